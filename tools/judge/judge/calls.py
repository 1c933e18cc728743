"""The calls in the transcripts that the simulator's server writes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


class InputError(Exception):
    """A transcript or a model can't be read."""


@dataclass(frozen=True)
class Call:
    """A request and its reply. `status` is None if a test's fault kept it from the cloud."""

    cloud: str
    method: str
    path: str
    query: str = ""
    body: bytes = b""
    status: int | None = None
    reply: bytes = b""
    test: str = ""
    agent: str = ""


def read(folder: Path) -> Iterator[Call]:
    """Every call in the transcripts below a folder."""
    for path in sorted(folder.rglob("*.calls")):
        try:
            yield from _entries(path)
        except (ValueError, KeyError) as error:
            raise InputError(f"{path} is no whole transcript: {error}") from error


def _entries(path: Path) -> Iterator[Call]:
    with path.open("rb") as file:
        while line := file.readline():
            head = json.loads(line)
            body, reply = (file.read(length) for length in head["lengths"])
            if [len(body), len(reply)] != head["lengths"]:
                raise ValueError("its last body is cut short")
            yield Call(
                cloud=head["cloud"],
                method=head["method"],
                path=head["path"],
                query=head["query"],
                body=body,
                status=head["status"],
                reply=reply,
                test=head["test"],
                agent=head["agent"] or "",
            )

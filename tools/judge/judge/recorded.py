"""Replies of real Azure and GCE that other projects recorded. They hold no request bodies."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import regex

from .calls import Call, InputError

# Cloud Custodian keeps the request only in the file's name, with a dash for each slash.
_FLIGHT = regex.compile(
    r"--(?P<method>[a-z]+)-(?P<project>cloud-custodian)"
    r"-(?:(?P<scope>aggregated|global)|(?P<scope>regions|zones)-(?P<place>[a-z]+-[a-z]+\d(-[a-f](?=-))?))"
    r"-(?P<kind>[a-zA-Z]+)(?:-(?P<name>[-a-z0-9]+?))?(?:-(?P<verb>[a-z]+[A-Z]\w+))?_\d+\.json$"
)

# Recordings that are not as the cloud sent them, by the start of the name and the end of the path.
_EDITED = {
    ("filter-metrics-with-metric-key-as-instance-id--", ""): "Custodian's own fields were added",
    ("lb-addresses-delete--", "/us-central1/addresses"): "it is the reply of another operation",
    ("lb-addresses-global-addresses--", ""): "an ID was made too large for 64 bits",
    ("mu-scc-subscriber-run--", ""): "the ID was replaced with letters",
    ("provider.", "/providers"): "only some resource types were kept",
}


def read(folder: Path) -> Iterator[Call]:
    for call in _all(folder):
        if not any(call.test.startswith(name) and call.path.endswith(end) for name, end in _EDITED):
            yield call


def _all(folder: Path) -> Iterator[Call]:
    for file in sorted(folder.glob("azure/*.json")):
        for entry in json.loads(file.read_bytes()):
            yield _call("azure", entry["method"], entry["url"], entry, file)
    for file in sorted(folder.glob("gce/manageiq/*.json")):
        entry = json.loads(file.read_bytes())
        yield _call("gce", "GET", entry["uri"], entry, file)
    for file in sorted(folder.glob("gce/custodian/*.json")):
        named = _FLIGHT.search(file.name)
        if named is None:
            raise InputError(f"the name of {file} tells no request")
        parts = filter(None, named.group("project", "scope", "place", "kind", "name", "verb"))
        url = "/".join(["/compute/v1/projects", *parts])
        yield _call("gce", named["method"].upper(), url, json.loads(file.read_bytes()), file)


def _call(cloud: str, method: str, url: str, entry: dict[str, Any], file: Path) -> Call:
    target, body = urlsplit(url), entry.get("body")
    return Call(
        cloud=cloud,
        method=method,
        path=target.path,
        query=target.query,
        status=int(entry["status"]),
        reply=json.dumps(body).encode() if body else b"",
        test=file.name,
        agent="a recording",
    )

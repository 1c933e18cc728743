"""`python -m judge.compare FOLDER`: the simulator's replies beside those in KUBEMOOR_RECORDED.

A real reply that the judge refuses is a fault of the judge, and makes the exit code 1. The
differences are only listed: a few recordings can't show that a cloud always does something.
"""

import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from . import calls, models, recorded
from .calls import Call
from .deviations import DEVIATIONS
from .report import Report
from .shapes import ANY, Shape


class Habits:
    """Which fields each type of the model came with, and how each operation was answered."""

    def __init__(self, replies: Iterable[Call]) -> None:
        self.objects: Counter[str] = Counter()
        self.fields: dict[str, Counter[str]] = defaultdict(Counter)
        self.answers: dict[str, set[str]] = defaultdict(set)
        for call in replies:
            if call.cloud != "aws" and call.status:
                self._add(call, call.status)

    def _add(self, call: Call, status: int) -> None:
        operation = (models.azure() if call.cloud == "azure" else models.gce()).find(call)
        if operation is None:
            return
        body = json.loads(call.reply or b"{}")
        code = body["error"]["code"] if status >= 400 and call.cloud == "azure" else ""
        self.answers[f"{call.cloud} {operation.name}"].add(f"{status} {code}".strip())
        # A mask, not the cloud, chooses the fields of its reply.
        if "fields" not in parse_qs(call.query):
            self._count(call.cloud, body, operation.replies.get(status) or ANY)

    def _count(self, cloud: str, value: Any, shape: Shape) -> None:
        if isinstance(value, list):
            for item in value:
                self._count(cloud, item, shape.items or ANY)
        # Azure gives a reference the type of what it refers to.
        elif isinstance(value, dict) and value.keys() != {"id"}:
            if shape.name:
                self.objects[f"{cloud} {shape.name}"] += 1
                self.fields[f"{cloud} {shape.name}"].update(value.keys())
            for name, inner in value.items():
                self._count(cloud, inner, shape.fields.get(name) or shape.items or ANY)


def differences(real: Habits, simulated: Habits) -> Iterator[str]:
    for name in sorted(real.objects.keys() & simulated.objects.keys()):
        count = real.objects[name]
        always = {field for field, times in real.fields[name].items() if times == count}
        if lacking := sorted(always - simulated.fields[name].keys()):
            yield f"{name}: in all {count} recorded, never simulated: {', '.join(lacking)}"
    for name in sorted(real.answers.keys() & simulated.answers.keys()):
        if lacking := sorted(real.answers[name] - simulated.answers[name]):
            given = ", ".join(sorted(simulated.answers[name]))
            yield f"{name}: recorded, never simulated: {', '.join(lacking)} (simulated: {given})"


def main(arguments: list[str]) -> int:
    folder = os.environ.get("KUBEMOOR_RECORDED")
    real = list(recorded.read(Path(folder))) if folder else []
    if len(arguments) != 1 or not real:
        print("name a folder of transcripts, and recordings in KUBEMOOR_RECORDED", file=sys.stderr)
        return 2
    report = Report(DEVIATIONS)
    for call in real:
        judge = models.azure() if call.cloud == "azure" else models.gce()
        verdict = judge.judge(call)
        if judge.find(call):
            verdict.flaws = [it for it in verdict.flaws if it.place.startswith("reply")]
        report.add(call, verdict)
    print(f"The recorded replies, by the models:\n{report}\n\nThe simulator, by the recordings:")
    print("\n".join(differences(Habits(real), Habits(calls.read(Path(arguments[0]))))))
    return 1 if report.findings else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

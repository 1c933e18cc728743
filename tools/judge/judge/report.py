"""Verdicts, grouped into findings."""

from collections import Counter
from dataclasses import dataclass, field

from .calls import Call
from .deviations import Deviation
from .shapes import Flaw
from .verdict import Verdict

_TESTS_SHOWN = 3


@dataclass
class _Finding:
    flaw: Flaw
    first: Call
    calls: int = 0
    tests: set[str] = field(default_factory=set)


class Report:
    def __init__(self, deviations: list[Deviation]) -> None:
        self._deviations = deviations
        self.calls: Counter[str] = Counter()
        self.findings: dict[str, _Finding] = {}
        self._operations: set[tuple[str, str]] = set()
        self._excused: Counter[Deviation] = Counter()

    def add(self, call: Call, verdict: Verdict) -> None:
        self.calls[call.cloud] += 1
        self._operations.add((call.cloud, verdict.operation))
        start = f"{call.cloud} {verdict.operation}"
        for text, flaw in {f"{start}: {it.place} {it.problem}": it for it in verdict.flaws}.items():
            if deviation := next((it for it in self._deviations if it.covers(text, call)), None):
                self._excused[deviation] += 1
                continue
            finding = self.findings.setdefault(text, _Finding(flaw, call))
            finding.calls += 1
            finding.tests.add(call.test)

    def __str__(self) -> str:
        lines = []
        for text, finding in sorted(self.findings.items()):
            first = finding.first
            lines.append(text)
            if finding.flaw.example:
                lines.append(f"    {finding.flaw.example}")
            lines.append(
                f"    {finding.calls} calls, first by {first.agent or 'a client with no name'} "
                f"with status {first.status}, in {', '.join(sorted(finding.tests)[:_TESTS_SHOWN])}"
            )
        operations = Counter(cloud for cloud, _ in self._operations)
        lines += [
            f"{cloud}: judged {calls} calls of {operations[cloud]} operations"
            for cloud, calls in sorted(self.calls.items())
        ]
        lines.append(
            f"{len(self.findings)} findings; {len(self._excused)} known deviations were met"
        )
        return "\n".join(lines)

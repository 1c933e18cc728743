"""`python -m judge FOLDER`: exits with 1 on a finding, and with 2 if it can't judge."""

import argparse
import sys
from pathlib import Path

from . import calls, models
from .deviations import DEVIATIONS
from .report import Report


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="judge")
    parser.add_argument("transcripts", type=Path)
    parser.add_argument("--partial", action="store_true", help="allow a cloud to have no calls")
    options = parser.parse_args(arguments)
    report = Report(DEVIATIONS)
    try:
        for call in calls.read(options.transcripts):
            report.add(call, models.judge_of(call.cloud).judge(call))
    except (calls.InputError, OSError) as error:
        print(f"cannot judge: {error}", file=sys.stderr)
        return 2
    print(report)
    if not options.partial and (silent := sorted(models.CLOUDS.keys() - report.calls.keys())):
        print(f"{options.transcripts} has no call to {', '.join(silent)}", file=sys.stderr)
        return 2
    return 1 if report.findings else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

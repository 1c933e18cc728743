import json
import unittest
from typing import Any

from judge import models
from judge.calls import Call


def encoded(value: Any) -> bytes:
    return json.dumps(value).encode()


class Case(unittest.TestCase):
    def expect(self, call: Call, *flaws: str) -> None:
        found = models.judge_of(call.cloud).judge(call).flaws
        self.assertEqual([f"{it.place} {it.problem}" for it in found], list(flaws))

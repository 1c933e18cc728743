"""What a cloud's judge says of one call."""

from dataclasses import dataclass, field
from typing import Protocol

from .calls import Call
from .shapes import Flaw


@dataclass
class Verdict:
    """The model's name for a call, and its flaws. A place starts with `request` or `reply`."""

    operation: str
    flaws: list[Flaw] = field(default_factory=list)


class Judge(Protocol):
    def judge(self, call: Call) -> Verdict: ...

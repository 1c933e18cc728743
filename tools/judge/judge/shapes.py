"""What a value may be, in one form for all vendors, and the check of a value against it."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import regex

Kind = Literal["object", "array", "string", "integer", "number", "boolean", "any"]

_TYPES: dict[Kind, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
}
_RANGES = {
    "int32": range(-(2**31), 2**31),
    "uint32": range(2**32),
    "int64": range(-(2**63), 2**63),
    "uint64": range(2**64),
}
_INTEGER = regex.compile(r"-?[0-9]+")
_TIME = regex.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")
_UUID = regex.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


class Flaw(NamedTuple):
    """A break of the model. `place` holds no index or name of a resource, so equal flaws group."""

    place: str
    problem: str
    example: str = ""


@dataclass(eq=False)
class Shape:
    """A type of the model. `least` and `most` bound a number, or the length of anything else."""

    kind: Kind
    name: str = ""
    # Models are large and cyclic, so an object's fields are looked up when they are first needed.
    find_fields: Callable[[], dict[str, Shape]] = dict
    required: frozenset[str] = frozenset()
    # An array's items, or the values of an object that is a map.
    items: Shape | None = None
    # The XML element, or the part of a parameter's name, that AWS puts around each item.
    item_tag: str = ""
    enum: frozenset[str] = frozenset()
    pattern: str = ""
    format: str = ""
    least: float = -math.inf
    most: float = math.inf
    _fields: dict[str, Shape] | None = field(default=None, init=False, repr=False)
    # Hashes of the values that passed. A listing repeats most of the one before it.
    _passed: set[int] = field(default_factory=set, init=False, repr=False)

    @property
    def fields(self) -> dict[str, Shape]:
        if self._fields is None:
            self._fields = self.find_fields()
        return self._fields

    def check(self, value: Any, place: str = "") -> list[Flaw]:
        """Every way in which a value is not of this shape."""
        if self.kind == "any":
            return []
        if type(value) not in _TYPES[self.kind]:
            return [Flaw(place, f"is no {self.kind}", _shown(value))]
        key = hash(repr(value))
        if key in self._passed:
            return []
        flaws = [*self._check_bounds(value, place), *self._check_content(value, place)]
        if not flaws:
            self._passed.add(key)
        return flaws

    def parse(self, text: str) -> Any:
        """The value of a parameter or an XML element. Bad text is kept, for `check` to refuse."""
        if self.kind == "integer" and _INTEGER.fullmatch(text):
            return int(text)
        if self.kind == "number" and regex.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text):
            return float(text)
        if self.kind == "boolean" and text in ("true", "false"):
            return text == "true"
        return text

    def _check_bounds(self, value: Any, place: str) -> Iterator[Flaw]:
        is_number = isinstance(value, int | float)
        size, noun = (value, "value") if is_number else (len(value), "length")
        if size < self.least:
            yield Flaw(place, f"has a {noun} below {self.least}", _shown(value))
        if size > self.most:
            yield Flaw(place, f"has a {noun} above {self.most}", f"{size}: {_shown(value)}")

    def _check_content(self, value: Any, place: str) -> Iterator[Flaw]:
        if isinstance(value, dict):
            yield from self._check_fields(value, place)
        elif isinstance(value, list):
            for item in value:
                yield from (self.items or ANY).check(item, f"{place}[]")
        elif self.enum and value not in self.enum:
            yield Flaw(
                place, f"is {_shown(value)}, which its enum lacks", _shown(sorted(self.enum))
            )
        elif self.pattern and isinstance(value, str) and not regex.search(self.pattern, value):
            yield Flaw(place, "does not match its pattern", f"{_shown(value)} {self.pattern}")
        elif not _has_format(value, self.format):
            yield Flaw(place, f"is no {self.format}", _shown(value))

    def _check_fields(self, value: dict[str, Any], place: str) -> Iterator[Flaw]:
        for name in sorted(self.required - value.keys()):
            yield Flaw(f"{place}.{name}", "is missing")
        for name, inner in value.items():
            if shape := self.fields.get(name):
                yield from shape.check(inner, f"{place}.{name}")
            elif self.items:
                yield from self.items.check(inner, f"{place}.*")
            else:
                yield Flaw(f"{place}.{name}", "is unknown", _shown(inner))


ANY = Shape("any")
TEXT = Shape("string")


def record(*required: str, **fields: Shape) -> Shape:
    """An object with these fields, for the few envelopes that the models leave out."""
    return Shape("object", find_fields=lambda: fields, required=frozenset(required))


def whole(pattern: str) -> str:
    """A pattern that all of a text must match."""
    return rf"\A(?:{pattern})\Z" if pattern else ""


def _has_format(value: Any, name: str) -> bool:
    if name in _RANGES:
        # Google sends 64-bit numbers as text.
        return bool(_INTEGER.fullmatch(str(value))) and int(value) in _RANGES[name]
    if name == "date-time":
        return bool(_TIME.fullmatch(value))
    if name == "uuid":
        return bool(_UUID.fullmatch(value))
    if name == "byte":
        try:
            base64.b64decode(value + "=" * (-len(value) % 4), altchars="-_", validate=True)
        except ValueError:
            return False
    return True


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 160 else f"{text[:160]}..."

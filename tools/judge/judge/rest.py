"""Operations that a method and a path choose, with JSON bodies: Google's and Azure's."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from .calls import Call
from .shapes import TEXT, Flaw, Shape


@dataclass
class Operation:
    name: str
    method: str
    # Such as `/projects/{project}/zones`. A parameter is one whole segment.
    template: str
    # The shapes of the path's parameters, and the query as an object.
    path: dict[str, Shape]
    query: Shape
    body: Shape | None = None
    # For each status of success, its body, or None if it has none.
    replies: dict[int, Shape | None] = field(default_factory=dict)

    def check_request(self, call: Call) -> Iterator[Flaw]:
        for part, segment in zip(self.template.split("/"), call.path.split("/"), strict=True):
            if part.startswith("{"):
                shape = self.path.get(part.strip("{}"), TEXT)
                yield from shape.check(shape.parse(unquote(segment)), f"request/{part}")
        pairs = parse_qsl(call.query, keep_blank_values=True)
        query = {name: self.query.fields.get(name, TEXT).parse(text) for name, text in pairs}
        if len(query) < len(pairs):
            yield Flaw("request?", "repeats a parameter", call.query)
        yield from self.query.check(query, "request?")
        yield from check_json(call.body, self.body, "request")

    def check_reply(self, call: Call, error: Shape) -> list[Flaw]:
        if call.status is None:
            return []
        if call.status >= 400:
            return check_json(call.reply, error, "reply")
        if call.status not in self.replies:
            return [Flaw("reply", f"has status {call.status}", f"{sorted(self.replies)} are known")]
        return check_json(call.reply, self.replies[call.status], "reply")


class Routes:
    """Finds the operation that a request calls."""

    def __init__(self, operations: Iterable[Operation], *, any_case: bool) -> None:
        self._any_case = any_case
        self._routes: dict[tuple[str, int], list[tuple[list[str], Operation]]] = defaultdict(list)
        # A word of a template outranks a parameter in the same place.
        for operation in sorted(operations, key=lambda it: it.template.count("{")):
            parts = self._split(operation.template)
            self._routes[operation.method, len(parts)].append((parts, operation))

    def find(self, call: Call) -> Operation | None:
        segments = self._split(call.path)
        for parts, operation in self._routes[call.method, len(segments)]:
            pairs = zip(reversed(parts), reversed(segments), strict=True)
            if all(part == given or (part.startswith("{") and given) for part, given in pairs):
                return operation
        return None

    def _split(self, path: str) -> list[str]:
        return (path.lower() if self._any_case else path).split("/")


def check_json(body: bytes, shape: Shape | None, place: str) -> list[Flaw]:
    if shape is None:
        return [Flaw(place, "has a body, but should have none", repr(body[:80]))] if body else []
    try:
        value = json.loads(body)
    except ValueError:
        return [Flaw(place, "has no JSON body", repr(body[:80]))]
    return shape.check(value, place)

"""Compute Engine, by Google's discovery document."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs

import regex

from .calls import Call
from .rest import Operation, Routes
from .shapes import ANY, TEXT, Flaw, Shape, record, whole
from .verdict import Verdict

Json = dict[str, Any]

# The document leaves out the envelope of errors, which all of Google's APIs share.
_REASON = record(
    "domain",
    "message",
    "reason",
    **dict.fromkeys(
        ["domain", "message", "reason", "location", "locationType", "extendedHelp", "debugInfo"],
        TEXT,
    ),
)
_ERROR = record(
    "error",
    error=record(
        "code",
        "message",
        code=Shape("integer", least=400, most=599),
        message=TEXT,
        status=TEXT,
        errors=Shape("array", items=_REASON),
        details=Shape("array", items=ANY),
    ),
)


class Gce:
    def __init__(self, document: Json) -> None:
        self._document = document
        self._named: dict[str, Shape] = {}
        methods = (m for it in document["resources"].values() for m in it["methods"].values())
        self._routes = Routes(map(self._operation, methods), any_case=False)

    def find(self, call: Call) -> Operation | None:
        return self._routes.find(call)

    def judge(self, call: Call) -> Verdict:
        operation = self.find(call)
        if operation is None:
            return Verdict(f"{call.method} {call.path}", [Flaw("request", "calls no operation")])
        flaws = [*operation.check_request(call), *operation.check_reply(call, _ERROR)]
        for mask in parse_qs(call.query).get("fields", []):
            flaws.extend(_check_mask(mask, operation.replies[200] or ANY))
        return Verdict(operation.name, flaws)

    def _operation(self, method: Json) -> Operation:
        parameters = self._document["parameters"] | method.get("parameters", {})
        query = {name: it for name, it in parameters.items() if it["location"] == "query"}
        reply = method.get("response")
        return Operation(
            name=method["id"].removeprefix("compute."),
            method=method["httpMethod"],
            template=f"/{self._document['servicePath']}{method['path']}",
            path={name: self._shape(it) for name, it in parameters.items() if name not in query},
            query=Shape(
                "object",
                find_fields=lambda: {name: self._shape(it) for name, it in query.items()},
                required=frozenset(name for name, it in query.items() if it.get("required")),
            ),
            body=self._body(method) if "request" in method else None,
            replies={200: self._shape(reply)} if reply else {200: None, 204: None},
        )

    def _body(self, method: Json) -> Shape:
        """A resource's fields name the methods that require them."""
        fields = self._document["schemas"][method["request"]["$ref"]].get("properties", {})
        required = frozenset(
            name
            for name, it in fields.items()
            if method["id"] in it.get("annotations", {}).get("required", [])
        )
        return dataclasses.replace(self._shape(method["request"]), required=required)

    def _shape(self, schema: Json) -> Shape:
        if name := schema.get("$ref"):
            if name not in self._named:
                self._named[name] = self._shape(self._document["schemas"][name])
            return self._named[name]
        items = schema.get("items") or schema.get("additionalProperties")
        is_kind = schema.get("default", "").startswith("compute#")
        return Shape(
            schema["type"],
            name=schema.get("id", ""),
            find_fields=lambda: {
                name: self._shape(it) for name, it in schema.get("properties", {}).items()
            },
            items=self._shape(items) if items else None,
            enum=frozenset([schema["default"]] if is_kind else schema.get("enum", [])),
            pattern=whole(schema.get("pattern", "")),
            format=schema.get("format", "").replace("google-datetime", "date-time"),
            least=float(schema.get("minimum", -math.inf)),
            most=float(schema.get("maximum", math.inf)),
        )


def _check_mask(mask: str, reply: Shape) -> Iterator[Flaw]:
    """Each name in a mask such as `items(name,tags/items),nextPageToken` must be a field."""
    enclosing, shape = [reply], reply
    for token in regex.findall(r"[(),]|[^(),/\s]+", mask):
        if token == "(":
            enclosing.append(shape)
        elif token == ",":
            shape = enclosing[-1]
        elif token == ")":
            enclosing.pop()
            if not enclosing:
                break
        else:
            while shape.kind == "array" and shape.items:
                shape = shape.items
            inner = shape.fields.get(token) or shape.items
            if inner is None and token != "*" and shape is not ANY:
                yield Flaw("request?.fields", f"names {token}, which the reply lacks", mask)
            shape = inner or ANY
    if len(enclosing) != 1:
        yield Flaw("request?.fields", "has unbalanced brackets", mask)

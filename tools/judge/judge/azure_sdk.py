"""Azure's operations, from the Python SDK that Microsoft generates from its REST specification.

No package carries the specification itself. The SDK keeps its paths, parameters, statuses, fields,
types, enums and limits. It is read as text and never imported, since the API versions that
kubemoor uses span several releases of each package.
"""

import ast
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import regex

from .calls import InputError
from .rest import Operation
from .shapes import ANY, Kind, Shape

_SCALARS: dict[str, tuple[Kind, str]] = {
    "str": ("string", ""),
    "duration": ("string", ""),
    "iso-8601": ("string", "date-time"),
    "bytearray": ("string", "byte"),
    "int": ("integer", ""),
    "float": ("number", ""),
    "bool": ("boolean", ""),
    "object": ("any", ""),
}
# Where the SDK flattens an object, it forgets which of its fields the specification requires.
_REQUIRED = {
    "InboundNatPool.properties": "backendPort frontendPortRangeEnd frontendPortRangeStart protocol",
    "LoadBalancingRule.properties": "frontendPort protocol",
    "OutboundRule.properties": "backendAddressPool frontendIPConfigurations protocol",
    "Probe.properties": "port protocol",
    "Route.properties": "nextHopType",
    "SecurityRule.properties": "access direction protocol",
    "VirtualMachineScaleSetNetworkConfiguration.properties": "ipConfigurations",
}
# A package with several API versions has a folder for each.
_OPERATIONS = regex.compile(
    r"(?P<package>azure/mgmt/(?:compute|network|resource/resources)(?:/v(?P<version>\w+))?)"
    r"/operations/\w*_operations\.py"
)
_TABLE = regex.compile(r"(?ms)^    (_validation|_attribute_map) = (\{\}|\{.*?^    \})")


class _Attribute(NamedTuple):
    # The SDK flattens nested objects, so a key can be `["properties", "port"]`.
    key: list[str]
    find_shape: Callable[[], Shape]
    is_required: bool


class Sdk:
    def __init__(self, wheels: list[Path]) -> None:
        self._wheels = wheels
        self._models: dict[tuple[Path, str], _Models] = {}

    def operations_at(self, version: str) -> Iterator[Operation]:
        for path in self._wheels:
            with ZipFile(path) as wheel:
                for found in filter(None, map(_OPERATIONS.fullmatch, wheel.namelist())):
                    if found["version"] in (None, version.replace("-", "_")):
                        key = (path, found["package"])
                        models = self._models.setdefault(key, _Models(*key))
                        yield from _operations(wheel.read(found[0]).decode(), version, models)


def _operations(source: str, version: str, models: "_Models") -> Iterator[Operation]:
    """A function builds each request. One method calls it, and may leave the reply to another."""
    if f'"api-version", "{version}"' not in source:
        return
    blocks = _blocks(source, "")
    for group, block in blocks.items():
        methods = _blocks(block, "    ")
        for name, method in methods.items():
            called = regex.search(r"= (build_\w+_request)\(", method)
            if called is None or f'"api-version", "{version}"' not in blocks[called[1]]:
                continue
            plain = name.removeprefix("_").removesuffix("_initial")
            title = f"{group.removesuffix('Operations')}_{plain.title().replace('_', '')}"
            operation = _request(title, blocks[called[1]], models)
            _add_bodies(operation, method + methods.get(f"begin_{plain}", ""), models)
            yield operation


def _request(title: str, builder: str, models: "_Models") -> Operation:
    path: dict[str, Shape] = {}
    query: dict[str, Shape] = {}
    for node in ast.walk(ast.parse(builder)):
        match node:
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    if isinstance(key, ast.Constant) and isinstance(value, ast.Call):
                        path[str(key.value)] = _parameter(value, builder, models)
            case ast.Assign(
                [ast.Subscript(ast.Name("_params"), ast.Constant(key))], ast.Call() as it
            ):
                query[str(key)] = _parameter(it, builder, models)
    # An optional parameter is set inside an `if`, and so is indented further.
    required = frozenset(regex.findall(r'^    _params\["(.+?)"\] =', builder, regex.MULTILINE))
    return Operation(
        name=title,
        method=_one(r'HttpRequest\(\s*method="(\w+)"', builder),
        template=_one(r'"template_url",\s*"(.+?)"', builder),
        path=path,
        query=Shape("object", find_fields=lambda: query, required=required),
    )


def _parameter(call: ast.Call, builder: str, models: "_Models") -> Shape:
    """From a call such as `_SERIALIZER.query("top", top, "int", minimum=1)`."""
    if len(call.args) < 3:
        return ANY
    name, type_name = ast.literal_eval(call.args[0]), ast.literal_eval(call.args[2])
    limits = {str(it.arg): ast.literal_eval(it.value) for it in call.keywords}
    enum = regex.search(rf"\b{name}: [\w\[]*\[str, \"?_models\.(\w+)", builder)
    return models.shape(type_name, limits, enum[1] if enum else "")


def _add_bodies(operation: Operation, methods: str, models: "_Models") -> None:
    sent = regex.search(r'_serialize\.body\(\s*\w+,\s*"(.+?)"', methods)
    got = regex.search(r'deserialized = self\._deserialize\(\s*"(.+?)"', methods)
    operation.body = models.shape(sent[1]) if sent else None
    for status in ast.literal_eval(_one(r"status_code not in (\[.+?\])", methods)):
        is_empty = status == 204 or (status == 202 and operation.method not in ("PUT", "PATCH"))
        operation.replies[status] = models.shape(got[1]) if got and not is_empty else None


class _Models:
    """The model classes and enums of one package."""

    def __init__(self, wheel: Path, package: str) -> None:
        self._wheel, self._package = wheel, package
        self._named: dict[str, Shape] = {}

    @cached_property
    def _classes(self) -> dict[str, str]:
        with ZipFile(self._wheel) as wheel:
            names = [it for it in wheel.namelist() if it.startswith(f"{self._package}/models/")]
            return _blocks("\n".join(wheel.read(name).decode() for name in names), "")

    def shape(self, type_name: str, limits: dict[str, Any] | None = None, enum: str = "") -> Shape:
        """For a type as the SDK spells it: `str`, `Subnet`, a list `[str]` or a map `{str}`."""
        limits = limits or {}
        if type_name[0] in "[{":
            kind: Kind = "array" if type_name[0] == "[" else "object"
            shape = Shape(kind, items=self.shape(type_name[1:-1], enum=enum))
        elif type_name in _SCALARS:
            kind, format_name = _SCALARS[type_name]
            values = regex.findall(
                r'^    \w+ = "(.*)"$', self._classes.get(enum, ""), regex.MULTILINE
            )
            shape = Shape(kind, format=format_name, enum=frozenset(values))
        else:
            return self._model(type_name)
        shape.pattern = limits.get("pattern", "")
        shape.least = max(
            limits.get(it, -math.inf) for it in ["minimum", "min_length", "min_items"]
        )
        shape.most = min(limits.get(it, math.inf) for it in ["maximum", "max_length", "max_items"])
        return shape

    def _model(self, name: str) -> Shape:
        if name not in self._named:
            self._named[name] = _unflatten(name, list(self._attributes(name)))
        return self._named[name]

    def _attributes(self, name: str) -> Iterator[_Attribute]:
        source = self._classes[name]
        tables = {table: ast.literal_eval(text) for table, text in _TABLE.findall(source)}
        # A class that adds no field has no table of its own.
        if "_attribute_map" not in tables and (
            base := regex.match(r"class \w+\(\s*(\w+)\s*\)", source)
        ):
            yield from self._attributes(base[1])
        for attribute, entry in tables.get("_attribute_map", {}).items():
            limits = tables.get("_validation", {}).get(attribute, {})
            # Only the docstring tells which enum a string is of.
            enum = regex.search(rf":vartype {attribute}:[^:]*?str\s+or\s+~[\w.]+\.(\w+)", source)
            find_shape = partial(self.shape, entry["type"], limits, enum[1] if enum else "")
            yield _Attribute(entry["key"].split("."), find_shape, limits.get("required", False))


def _unflatten(name: str, attributes: list[_Attribute]) -> Shape:
    own = {it.key[0]: it for it in attributes if len(it.key) == 1}
    nested: dict[str, list[_Attribute]] = {}
    for it in attributes:
        if len(it.key) > 1:
            nested.setdefault(it.key[0], []).append(it._replace(key=it.key[1:]))
    required = [key for key, it in own.items() if it.is_required]
    return Shape(
        "object",
        name=name,
        find_fields=lambda: {
            **{key: it.find_shape() for key, it in own.items()},
            **{key: _unflatten(f"{name}.{key}", below) for key, below in nested.items()},
        },
        required=frozenset([*required, *_REQUIRED.get(name, "").split()]),
    )


def _blocks(source: str, indent: str) -> dict[str, str]:
    """The text of each class and function at this depth. Of overloads, the last is the real one."""
    starts = list(regex.finditer(rf"^{indent}(?:class|def) (\w+)", source, regex.MULTILINE))
    ends = [it.start() for it in starts[1:]] + [len(source)]
    return {it[1]: source[it.start() : end] for it, end in zip(starts, ends, strict=False)}


def _one(pattern: str, source: str) -> str:
    found = regex.search(pattern, source)
    if found is None:
        raise InputError(f"the SDK's code is not as expected: no {pattern} in {source[:80]}")
    return str(found[1])

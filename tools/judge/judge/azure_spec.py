"""Azure's operations, from the OpenAPI 2 files of its REST specification."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .calls import InputError
from .rest import Operation
from .shapes import ANY, Shape

Json = dict[str, Any]

_PROVIDERS = ["compute", "network", "resources"]
_METHODS = ["get", "put", "post", "patch", "delete", "head"]


class Specification:
    """A checkout of Azure/azure-rest-api-specs."""

    def __init__(self, checkout: Path) -> None:
        self._root = checkout / "specification"
        if not self._root.is_dir():
            raise InputError(f"{checkout} has no folder `specification`")
        self._files: dict[Path, Json] = {}
        self._named: dict[tuple[Path, str], Shape] = {}

    def operations_at(self, version: str) -> Iterator[Operation]:
        for provider in _PROVIDERS:
            folder = self._root / provider / "resource-manager"
            for file in sorted(folder.glob("**/stable/*/*.json")):
                if file.parent.name == version:
                    yield from self._operations(file.resolve())

    def _operations(self, file: Path) -> Iterator[Operation]:
        for template, methods in self._read(file).get("paths", {}).items():
            for method in methods.keys() & _METHODS:
                shared = methods.get("parameters", [])
                yield self._operation(file, template, method, methods[method], shared)

    def _operation(
        self, file: Path, template: str, method: str, entry: Json, shared: list[Json]
    ) -> Operation:
        shapes: dict[str, dict[str, Shape]] = {"path": {}, "query": {}, "body": {}, "header": {}}
        required = set()
        for listed in shared + entry.get("parameters", []):
            home, parameter = self._follow(file, listed)
            schema = parameter.get("schema", {**parameter, "required": []})
            shapes[parameter["in"]][parameter["name"]] = self._shape(home, schema)
            if parameter["in"] == "query" and parameter.get("required"):
                required.add(parameter["name"])
        return Operation(
            name=entry["operationId"],
            method=method.upper(),
            template=template,
            path=shapes["path"],
            query=Shape(
                "object", find_fields=lambda: shapes["query"], required=frozenset(required)
            ),
            body=next(iter(shapes["body"].values()), None),
            replies={
                int(status): self._shape(file, reply["schema"]) if "schema" in reply else None
                for status, reply in entry["responses"].items()
                if status.startswith("2")
            },
        )

    def _shape(self, file: Path, schema: Json) -> Shape:
        if "$ref" not in schema:
            return self._translate(file, schema, "")
        home, target = self._follow(file, schema)
        name = schema["$ref"].rpartition("/")[2]
        if (home, name) not in self._named:
            self._named[home, name] = self._translate(home, target, name)
        return self._named[home, name]

    def _translate(self, file: Path, schema: Json, name: str) -> Shape:
        own = schema.get("properties", {})
        parents = [self._shape(file, parent) for parent in schema.get("allOf", [])]
        items = schema.get("items", schema.get("additionalProperties"))
        kind = schema.get("type", "object")
        # The fields of a subtype, and of an object that declares none, can't be known here.
        if "discriminator" in schema or (kind == "object" and not (own or parents or items)):
            items = True
        return Shape(
            kind,
            name=name,
            find_fields=lambda: {
                **{key: shape for parent in parents for key, shape in parent.fields.items()},
                **{key: self._shape(file, it) for key, it in own.items()},
            },
            required=frozenset(schema.get("required", [])).union(*(it.required for it in parents)),
            items=ANY if items is True else self._shape(file, items) if items else None,
            enum=frozenset(schema.get("enum", [])),
            pattern=schema.get("pattern", ""),
            format=schema.get("format", ""),
            least=_first(schema, ["minimum", "minLength", "minItems"], -math.inf),
            most=_first(schema, ["maximum", "maxLength", "maxItems"], math.inf),
        )

    def _follow(self, file: Path, node: Json) -> tuple[Path, Json]:
        """What a node refers to, and the file that holds it."""
        while "$ref" in node:
            relative, _, pointer = node["$ref"].partition("#/")
            file = (file.parent / relative).resolve() if relative else file
            node = self._read(file)
            for key in pointer.split("/"):
                node = node[key]
        return file, node

    def _read(self, file: Path) -> Json:
        if file not in self._files:
            self._files[file] = json.loads(file.read_bytes())
        return self._files[file]


def _first(schema: Json, keys: list[str], default: float) -> float:
    return next((schema[key] for key in keys if key in schema), default)

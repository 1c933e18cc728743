import tempfile
import unittest
from pathlib import Path
from typing import Any

from judge.azure import Azure
from judge.azure_spec import Specification
from judge.calls import Call

from .support import encoded

COMMON = "../../../../../common-types/types.json#"
FILES = {
    "common-types/types.json": {
        "parameters": {
            "Version": {"name": "api-version", "in": "query", "required": True, "type": "string"}
        },
        "definitions": {
            "Resource": {
                "required": ["location"],
                "properties": {"location": {"$ref": "#/definitions/Place"}},
            },
            "Place": {"type": "string", "enum": ["north"]},
        },
    },
    "network/resource-manager/Harbour/stable/2030-01-01/buoy.json": {
        "paths": {
            "/buoys/{name}": {
                "parameters": [{"$ref": f"{COMMON}/parameters/Version"}],
                "put": {
                    "operationId": "Buoys_Put",
                    "parameters": [
                        {"name": "name", "in": "path", "type": "string", "maxLength": 3},
                        {"name": "buoy", "in": "body", "schema": {"$ref": "#/definitions/Buoy"}},
                    ],
                    "responses": {"204": {}, "default": {}},
                },
            }
        },
        "definitions": {
            "Buoy": {
                "allOf": [{"$ref": f"{COMMON}/definitions/Resource"}],
                "properties": {
                    "depth": {"type": "integer", "maximum": 9},
                    "chained": {"type": "array", "items": {"$ref": "#/definitions/Buoy"}},
                },
            }
        },
    },
}


class Checkout(unittest.TestCase):
    def flaws(self, name: str, buoy: dict[str, Any]) -> list[str]:
        with tempfile.TemporaryDirectory() as checkout:
            for relative, content in FILES.items():
                file = Path(checkout, "specification", relative)
                file.parent.mkdir(parents=True)
                file.write_bytes(encoded(content))
            call = Call(
                "azure", "PUT", f"/buoys/{name}", "api-version=2030-01-01", encoded(buoy), 204
            )
            verdict = Azure(Specification(Path(checkout)).operations_at).judge(call)
        return [f"{it.place} {it.problem}" for it in verdict.flaws]

    def test_references_parents_and_cycles_are_followed(self) -> None:
        right = {"location": "north", "depth": 9}
        self.assertEqual(self.flaws("a", {**right, "chained": [right]}), [])
        self.assertEqual(
            self.flaws("long", {"depth": 10, "chained": [{"location": "south", "colour": "red"}]}),
            [
                "request/{name} has a length above 3",
                "request.location is missing",
                "request.depth has a value above 9",
                "request.chained[].location is 'south', which its enum lacks",
                "request.chained[].colour is unknown",
            ],
        )

from dataclasses import replace
from typing import Any

from judge.calls import Call

from .support import Case, encoded

PROJECT = "/compute/v1/projects/moor"
LIST = Call("gce", "GET", f"{PROJECT}/global/routes")
ROUTE = {"name": "a", "destRange": "10.0.0.0/24", "network": "n", "priority": 1000}


def insert(route: dict[str, Any]) -> Call:
    return replace(LIST, method="POST", body=encoded(route))


def listed(*routes: dict[str, Any]) -> Call:
    return replace(LIST, status=200, reply=encoded({"items": routes}))


class Requests(Case):
    def test_right_ones_pass(self) -> None:
        self.expect(insert(ROUTE))
        self.expect(replace(LIST, query="maxResults=500&fields=items(name,warnings/code),id"))

    def test_paths_and_methods(self) -> None:
        self.expect(replace(LIST, method="PUT"), "request calls no operation")
        self.expect(replace(LIST, path=f"{PROJECT}/global/Routes"), "request calls no operation")
        self.expect(replace(LIST, path=f"{LIST.path}/"), "request calls no operation")
        self.expect(
            replace(LIST, path=f"{LIST.path}/A"), "request/{route} does not match its pattern"
        )

    def test_queries(self) -> None:
        for query, flaw in [
            ("pageSize=1", ".pageSize is unknown"),
            ("maxResults=all", ".maxResults is no integer"),
            ("alt=json&alt=json", " repeats a parameter"),
            ("fields=items(name),name", ".fields names name, which the reply lacks"),
            ("fields=items(name", ".fields has unbalanced brackets"),
        ]:
            with self.subTest(query):
                self.expect(replace(LIST, query=query), f"request?{flaw}")

    def test_bodies(self) -> None:
        self.expect(replace(LIST, body=b"{}"), "request has a body, but should have none")
        self.expect(replace(LIST, method="POST"), "request has no JSON body")
        self.expect(insert(ROUTE | {"name": "a" * 63}))
        self.expect(insert(ROUTE | {"name": "a" * 64}), "request.name does not match its pattern")
        self.expect(insert(ROUTE | {"nextHop": "a"}), "request.nextHop is unknown")
        self.expect(insert(ROUTE | {"priority": -1}), "request.priority is no uint32")
        self.expect(insert(ROUTE | {"priority": True}), "request.priority is no integer")

    def test_a_field_is_required_only_by_the_methods_that_it_names(self) -> None:
        route = {name: value for name, value in ROUTE.items() if name != "network"}
        self.expect(listed(route))
        self.expect(insert(route), "request.network is missing")


class Replies(Case):
    def test_a_wrong_item_is_found_among_those_that_passed_and_found_again(self) -> None:
        self.expect(listed({"routeType": "STATIC"}))
        for _ in range(2):
            self.expect(
                listed({"routeType": "STATIC"}, {"routeType": "STATIc"}),
                "reply.items[].routeType is 'STATIc', which its enum lacks",
            )

    def test_ids_and_kinds(self) -> None:
        self.expect(listed({"id": "1", "kind": "compute#route"}))
        self.expect(listed({"id": 1}), "reply.items[].id is no string")
        self.expect(listed({"id": "one"}), "reply.items[].id is no uint64")
        self.expect(
            listed({"kind": "compute#zone"}),
            "reply.items[].kind is 'compute#zone', which its enum lacks",
        )

    def test_statuses_and_errors(self) -> None:
        self.expect(replace(listed(), status=201), "reply has status 201")
        error = encoded({"error": {"code": 404, "message": "gone"}})
        self.expect(replace(LIST, status=404, reply=error))
        self.expect(replace(LIST, status=404, reply=b"{}"), "reply.error is missing")

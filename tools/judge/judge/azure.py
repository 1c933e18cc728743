"""Azure Resource Manager, by the models of the API version that each request names."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from urllib.parse import parse_qs, parse_qsl, urlsplit

import regex

from .calls import Call
from .rest import Operation, Routes
from .shapes import ANY, TEXT, Flaw, Shape, record
from .verdict import Verdict

# Resource Manager answers for every provider with the same errors, and the same status of a
# long-running operation. The providers' models have neither in full.
_DETAIL: Shape = Shape(
    "object",
    required=frozenset(["code", "message"]),
    find_fields=lambda: {
        **dict.fromkeys(["code", "message", "target"], TEXT),
        "details": Shape("array", items=_DETAIL),
        "additionalInfo": Shape("array", items=record("type", type=TEXT, info=ANY)),
        "innererror": ANY,
    },
)
_ERROR = record("error", error=_DETAIL)
_TIME = Shape("string", format="date-time")
_STATUS = record(
    "status",
    status=Shape("string", enum=frozenset(["InProgress", "Succeeded", "Failed", "Canceled"])),
    id=TEXT,
    name=TEXT,
    startTime=_TIME,
    endTime=_TIME,
    percentComplete=Shape("number", least=0, most=100),
    properties=ANY,
    error=_DETAIL,
)
_LOCATION = "/subscriptions/{subscriptionId}/providers/{provider}/locations/{location}"
_POLL = Operation(
    name="Operations_Poll",
    method="GET",
    template=_LOCATION + "/operations/{id}",
    path={},
    # The cloud writes the URL, so any parameter may be in it.
    query=Shape("object", items=TEXT),
    replies={200: _STATUS, 202: None},
)
_RESULT = dataclasses.replace(
    _POLL,
    name="Operations_Result",
    template=_LOCATION + "/operationResults/{id}",
    replies={200: ANY, 202: None, 204: None},
)
_POLLS = Routes([_POLL, _RESULT], any_case=True)
_NEXT_LINK = regex.compile(rb'"nextLink":\s*("[^"]+")')


class Azure:
    def __init__(self, operations_at: Callable[[str], Iterable[Operation]]) -> None:
        self._operations_at = operations_at
        self._versions: dict[str, Routes] = {}
        self._next_pages: set[str] = set()

    def find(self, call: Call) -> Operation | None:
        version = _version(call)
        if not version:
            return None
        if version not in self._versions:
            self._versions[version] = Routes(self._operations_at(version), any_case=True)
        return _POLLS.find(call) or self._versions[version].find(call)

    def judge(self, call: Call) -> Verdict:
        operation = self.find(call)
        if operation is None:
            flaw = Flaw("request", "calls no operation")
            return Verdict(f"{call.method} {call.path}@{_version(call)}", [flaw])
        # The link to a next page is opaque: a client must send it as the cloud wrote it.
        is_next_page = _page(call.path, call.query) in self._next_pages
        flaws = [] if is_next_page else list(operation.check_request(call))
        flaws += operation.check_reply(call, _ERROR)
        for text in _NEXT_LINK.findall(call.reply):
            link = urlsplit(json.loads(text))
            self._next_pages.add(_page(link.path, link.query))
        return Verdict(f"{operation.name}@{_version(call)}", flaws)


def _page(path: str, query: str) -> str:
    return f"{path} {sorted(parse_qsl(query))}"


def _version(call: Call) -> str:
    return parse_qs(call.query).get("api-version", [""])[0]

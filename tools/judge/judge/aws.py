"""EC2, both load balancing APIs and STS, by botocore's models."""

import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl
from xml.etree import ElementTree

import botocore.session
from botocore.model import OperationModel, ServiceModel

from .calls import Call
from .shapes import ANY, TEXT, Flaw, Kind, Shape, record, whole
from .verdict import Verdict

SERVICES = ["ec2", "elb", "elbv2", "sts"]

_KINDS: dict[str, tuple[Kind, str]] = {
    "structure": ("object", ""),
    "list": ("array", ""),
    "string": ("string", ""),
    "timestamp": ("string", "date-time"),
    "blob": ("string", "byte"),
    "integer": ("integer", "int32"),
    "long": ("integer", "int64"),
    "float": ("number", ""),
    "double": ("number", ""),
    "boolean": ("boolean", ""),
}

# The models leave out the envelopes, and the errors that any action can give.
_ERROR = record("Code", "Message", Code=TEXT, Message=TEXT, Type=TEXT)
_QUERY_ERROR = record("Error", "RequestId", Error=_ERROR, RequestId=TEXT)
_EC2_ERROR = record(
    "Errors", "RequestID", Errors=Shape("array", items=_ERROR, item_tag="Error"), RequestID=TEXT
)
_COMMON_ERRORS = {
    "AccessDenied": 403,
    "ExpiredToken": 403,
    "InternalFailure": 500,
    "InvalidAction": 400,
    "InvalidClientTokenId": 403,
    "InvalidParameterCombination": 400,
    "InvalidParameterValue": 400,
    "MissingParameter": 400,
    "RequestExpired": 400,
    "ServiceUnavailable": 503,
    "SignatureDoesNotMatch": 403,
    "Throttling": 400,
    "ValidationError": 400,
}


class Aws:
    def __init__(self) -> None:
        session = botocore.session.get_session()
        models = (session.get_service_model(name) for name in SERVICES)
        # The simulator serves all four on one port, so the version tells them apart.
        self._services = {model.api_version: _Service(model) for model in models}

    def judge(self, call: Call) -> Verdict:
        pairs = parse_qsl(call.body.decode(errors="replace"), keep_blank_values=True)
        form = dict(pairs)
        repeats = len(form) < len(pairs)
        action, version = form.pop("Action", ""), form.pop("Version", "")
        service = self._services.get(version)
        is_posted = (call.method, call.path, call.query) == ("POST", "/", "")
        if not is_posted or service is None or action not in service.model.operation_names:
            name = f"{action}@{version}" if is_posted else f"{call.method} {call.path}"
            return Verdict(name, [Flaw("request", "calls no operation")])
        operation = service.model.operation_model(action)
        flaws = [Flaw("request", "repeats a parameter")] if repeats else []
        flaws += service.check_request(operation, form) + service.check_reply(operation, call)
        return Verdict(f"{service.model.service_name}.{action}", flaws)


class _Service:
    def __init__(self, model: ServiceModel) -> None:
        self.model = model
        self._is_ec2 = model.protocol == "ec2"
        self._shapes: dict[tuple[str, bool], Shape] = {}

    def check_request(self, operation: OperationModel, form: dict[str, str]) -> list[Flaw]:
        shape = self._shape(operation.input_shape, is_request=True)
        flaws: list[Flaw] = []
        value = _from_form(form, shape, "request", flaws) if form else {}
        return flaws + shape.check(value, "request")

    def check_reply(self, operation: OperationModel, call: Call) -> list[Flaw]:
        if call.status is None:
            return []
        try:
            root = ElementTree.fromstring(call.reply)
        except ElementTree.ParseError as error:
            return [Flaw("reply", "has no XML body", str(error))]
        if call.status == 200:
            namespace = self.model.metadata["xmlNamespace"].rstrip("/")
            tag, shape = f"{operation.name}Response", self._envelope(operation)
            is_right = root.tag in (f"{{{namespace}}}{tag}", f"{{{namespace}/}}{tag}")
        else:
            tag, shape = (
                ("Response", _EC2_ERROR) if self._is_ec2 else ("ErrorResponse", _QUERY_ERROR)
            )
            is_right = _name(root) == tag
        flaws = [] if is_right else [Flaw("reply", f"is no {tag} of this API", root.tag)]
        value = _from_xml(root, shape, "reply", flaws)
        flaws += shape.check(value, "reply")
        # EC2's model lists no errors.
        if call.status != 200 and not self._is_ec2 and not flaws:
            flaws.extend(_check_error(operation, value["Error"]["Code"], call.status))
        return flaws

    def _envelope(self, operation: OperationModel) -> Shape:
        output = operation.output_shape
        result = self._shape(output, is_request=False)
        if self._is_ec2:
            # An action with no output answers `<return>true</return>`.
            fields = result.fields if output else {"return": Shape("boolean")}
            return record("requestId", *result.required, **{"requestId": TEXT, **fields})
        fields = {"ResponseMetadata": record("RequestId", RequestId=TEXT)}
        if output:
            fields[output.serialization["resultWrapper"]] = result
        return record(*fields, **fields)

    def _shape(self, model: Any, *, is_request: bool) -> Shape:
        if model is None:
            return record()
        key = (model.name, is_request)
        if key not in self._shapes:
            self._shapes[key] = self._translate(model, is_request=is_request)
        return self._shapes[key]

    def _translate(self, model: Any, *, is_request: bool) -> Shape:
        kind, format_name = _KINDS.get(model.type_name, ("any", ""))
        shape = Shape(
            kind,
            format=format_name,
            enum=frozenset(model.metadata.get("enum", [])),
            pattern=whole(model.metadata.get("pattern", "")),
            least=model.metadata.get("min", -math.inf),
            most=model.metadata.get("max", math.inf),
        )
        is_ec2_request = self._is_ec2 and is_request
        if kind == "array":
            shape.items = self._shape(model.member, is_request=is_request)
            tag = model.member.serialization.get("name", "member")
            shape.item_tag = "" if is_ec2_request else tag
        if kind == "object":
            names = {
                name: _wire_name(name, member.serialization, is_ec2_request=is_ec2_request)
                for name, member in model.members.items()
            }
            shape.required = frozenset(names[name] for name in model.required_members)
            shape.find_fields = lambda: {
                names[name]: self._shape(member, is_request=is_request)
                for name, member in model.members.items()
            }
        return shape


def _wire_name(member: str, serialization: dict[str, str], *, is_ec2_request: bool) -> str:
    name = serialization.get("name", member)
    if is_ec2_request:
        return serialization.get("queryName", name[0].upper() + name[1:])
    return name


def _check_error(operation: OperationModel, code: str, status: int) -> Iterator[Flaw]:
    statuses = _COMMON_ERRORS | {
        shape.error_code: shape.metadata.get("error", {}).get("httpStatusCode", 400)
        for shape in operation.error_shapes
    }
    if code not in statuses:
        own = ", ".join(shape.error_code for shape in operation.error_shapes)
        yield Flaw("reply", f"has the error {code}, which the action lacks", own)
    elif status != statuses[code]:
        yield Flaw("reply", f"has {code} with status {status}", f"{statuses[code]} is right")


def _from_form(form: dict[str, str], shape: Shape, place: str, flaws: list[Flaw]) -> Any:
    """The value of the parameters below one name, which is cut off them. Its own key is empty."""
    if "" in form:
        if len(form) > 1:
            flaws.append(Flaw(place, "has both a value and parts"))
        # The Query protocol spells an empty list as an empty value. EC2's can't spell one.
        return [] if shape.item_tag and not form[""] else shape.parse(form[""])
    parts = _by_first_part(form)
    if shape.kind != "array":
        return {
            name: _from_form(rest, shape.fields.get(name, ANY), f"{place}.{name}", flaws)
            for name, rest in parts.items()
        }
    if shape.item_tag:
        if list(parts) != [shape.item_tag]:
            flaws.append(Flaw(place, f"has items without .{shape.item_tag}", str(list(parts))))
        parts = _by_first_part(parts.get(shape.item_tag, {}))
    if parts.keys() != {str(index + 1) for index in range(len(parts))}:
        flaws.append(Flaw(place, "has items that are not numbered from 1", str(list(parts))))
    return [_from_form(it, shape.items or ANY, f"{place}[]", flaws) for it in parts.values()]


def _by_first_part(form: dict[str, str]) -> dict[str, dict[str, str]]:
    parts: dict[str, dict[str, str]] = {}
    for key, text in form.items():
        first, _, rest = key.partition(".")
        parts.setdefault(first, {})[rest] = text
    return parts


def _from_xml(element: ElementTree.Element, shape: Shape, place: str, flaws: list[Flaw]) -> Any:
    text = element.text or ""
    if len(element) == 0 and (text.strip() or shape.kind not in ("array", "object")):
        return shape.parse(text)
    if shape.kind == "array":
        if strays := {_name(child) for child in element} - {shape.item_tag}:
            flaws.append(Flaw(place, f"has items that are no <{shape.item_tag}>", str(strays)))
        return [_from_xml(child, shape.items or ANY, f"{place}[]", flaws) for child in element]
    value = {}
    for child in element:
        name = _name(child)
        if name in value and shape is not ANY:
            flaws.append(Flaw(f"{place}.{name}", "is repeated"))
        value[name] = _from_xml(child, shape.fields.get(name, ANY), f"{place}.{name}", flaws)
    return value


def _name(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]

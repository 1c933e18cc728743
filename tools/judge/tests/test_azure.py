from dataclasses import replace
from typing import Any

from judge.calls import Call

from .support import Case, encoded

PROVIDERS = "/subscriptions/s/resourcegroups/g/providers"
GET = Call(
    "azure", "GET", f"{PROVIDERS}/Microsoft.Network/loadBalancers/a", "api-version=2025-05-01"
)
PROBE = "request.properties.probes[].properties"


def put(probe: dict[str, Any]) -> Call:
    probe = {"protocol": "Tcp", "port": 80} | probe
    balancer = {"tags": {"a": "b"}, "properties": {"probes": [{"properties": probe}]}}
    return replace(GET, method="PUT", body=encoded(balancer))


class Requests(Case):
    def test_a_right_one_passes(self) -> None:
        self.expect(put({"probeThreshold": 2}))

    def test_paths_methods_and_versions(self) -> None:
        self.expect(replace(GET, method="POST"), "request calls no operation")
        self.expect(replace(GET, path=f"{GET.path}/pools/a"), "request calls no operation")
        self.expect(replace(GET, query=""), "request calls no operation")
        self.expect(replace(GET, query="api-version=2025-04-01"), "request calls no operation")

    def test_each_version_has_its_own_model(self) -> None:
        old = replace(
            put({"probeThreshold": 2}),
            query="api-version=2018-11-01",
        )
        self.expect(old, f"{PROBE}.probeThreshold is unknown")

    def test_queries(self) -> None:
        self.expect(replace(GET, query=f"{GET.query}&expand=a"), "request?.expand is unknown")
        check = f"{PROVIDERS}/Microsoft.Network/virtualNetworks/a/CheckIPAddressAvailability"
        self.expect(replace(GET, path=check), "request?.ipAddress is missing")
        vm = replace(GET, path=f"{PROVIDERS}/Microsoft.Compute/virtualMachines/a")
        self.expect(replace(vm, query="api-version=2025-04-01&%24expand=instanceView"))
        self.expect(
            replace(vm, query="api-version=2025-04-01&%24expand=all"),
            "request?.$expand is 'all', which its enum lacks",
        )

    def test_only_a_link_that_the_cloud_gave_may_have_other_parameters(self) -> None:
        first = replace(GET, path=f"{PROVIDERS}/Microsoft.Network/loadBalancers")
        second = replace(first, query=f"{GET.query}&$skiptoken=1")
        self.expect(second, "request?.$skiptoken is unknown")
        link = f"https://127.0.0.1{second.path}?{second.query}"
        self.expect(replace(first, status=200, reply=encoded({"value": [], "nextLink": link})))
        self.expect(second)

    def test_bodies(self) -> None:
        self.expect(put({"Port": 80}), f"{PROBE}.Port is unknown")
        self.expect(put({"port": "80"}), f"{PROBE}.port is no integer")
        self.expect(put({"protocol": "Udp"}), f"{PROBE}.protocol is 'Udp', which its enum lacks")
        self.expect(
            replace(put({}), body=encoded({"tags": {"a": 1}})), "request.tags.* is no string"
        )

    def test_required_fields_and_limits(self) -> None:
        probes = encoded({"properties": {"probes": [{"properties": {"port": 80}}]}})
        self.expect(replace(put({}), body=probes), f"{PROBE}.protocol is missing")
        vm = Call(
            "azure",
            "PUT",
            f"{PROVIDERS}/Microsoft.Compute/virtualMachines/a",
            "api-version=2025-04-01",
        )
        self.expect(replace(vm, body=b"{}"), "request.location is missing")
        group = replace(vm, path=f"{PROVIDERS}/Microsoft.Compute/hostGroups/a")
        body = encoded({"location": "a", "properties": {"platformFaultDomainCount": 0}})
        self.expect(
            replace(group, body=body),
            "request.properties.platformFaultDomainCount has a value below 1",
        )


class Replies(Case):
    def test_a_long_write_answers_with_its_resource(self) -> None:
        self.expect(replace(put({}), status=201, reply=encoded({"etag": "1"})))
        self.expect(
            replace(put({}), status=201, reply=encoded({"eTag": "1"})), "reply.eTag is unknown"
        )
        self.expect(replace(put({}), status=202), "reply has status 202")

    def test_errors(self) -> None:
        error = encoded({"error": {"code": "ResourceNotFound", "message": "gone"}})
        self.expect(replace(GET, status=404, reply=error))
        self.expect(
            replace(GET, status=404, reply=encoded({"error": {"code": 404, "message": "gone"}})),
            "reply.error.code is no string",
        )

    def test_polls(self) -> None:
        path = "/subscriptions/s/providers/Microsoft.Network/locations/a/operations/1"
        poll = replace(GET, path=path, status=200)
        self.expect(replace(poll, reply=encoded({"status": "Succeeded"})))
        self.expect(
            replace(poll, reply=encoded({"status": "Done"})),
            "reply.status is 'Done', which its enum lacks",
        )

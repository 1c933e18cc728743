"""Where a call may differ from its vendor's model, and how we know."""

from dataclasses import dataclass

import regex

from .calls import Call


@dataclass(frozen=True)
class Deviation:
    # Must match all of a finding's first line. `*` stands for any text.
    finding: str
    evidence: str
    # For what one test does on purpose: the end of its name.
    test: str = ""
    # For what another program does: the start of its user agent.
    agent: str = ""

    def covers(self, finding: str, call: Call) -> bool:
        if not (call.test.endswith(self.test) and call.agent.startswith(self.agent)):
            return False
        pattern = ".*".join(map(regex.escape, self.finding.split("*")))
        return bool(regex.fullmatch(pattern, finding))


_RECORDED = "cloud-provider-azure's recordings of the public and Chinese clouds have it"
_PLANTED = "The test plants a field of a later API version, to see that a write keeps it."

DEVIATIONS = [
    Deviation(
        "aws * /latest/*: request calls no operation",
        "Upstream's SDK also looks for the metadata service at the endpoint that a test gives it.",
        agent="aws-sdk-go-v2/",
    ),
    Deviation(
        "azure *.hardwareProfile.vmSize is *, which its enum lacks",
        "The field's own description says that the enum is deprecated.",
    ),
    Deviation("azure NetworkInterfaces_*: reply*.kind is unknown", _RECORDED),
    Deviation("azure NetworkInterfaces_*: reply*.properties.allowPort25Out is unknown", _RECORDED),
    Deviation("azure PrivateLinkServices_*: reply*.properties.resourceGuid is unknown", _RECORDED),
    Deviation("azure Providers_Get@*: reply.authorizations is unknown", _RECORDED),
    Deviation(
        "azure LoadBalancers_*.properties.novelty is unknown",
        _PLANTED,
        test="::what_is_not_ours_survives",
    ),
    Deviation(
        "azure RouteTables_*.properties.future* is unknown",
        _PLANTED,
        test="::one_write_adds_repairs_and_removes_and_keeps_all_that_is_not_ours",
    ),
    Deviation(
        "azure *.properties.neighbourPreviewSetting is unknown",
        "The simulator's third party plants this field, to see that a write keeps it.",
    ),
    Deviation(
        "azure GET /progress@: request calls no operation",
        "The test makes up the URL at which an operation is polled.",
        test="::a_write_is_followed_to_its_end_however_azure_reports_progress",
    ),
]

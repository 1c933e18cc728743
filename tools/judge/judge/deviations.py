"""Where a call may differ from its vendor's model, and how we know."""

from dataclasses import dataclass

import regex

from .calls import Call


@dataclass(frozen=True)
class Deviation:
    # Must match all of a finding's first line. `*` stands for any text.
    finding: str
    evidence: str
    # For a bad request that a test sends on purpose: the end of its name. The cloud must refuse it.
    test: str = ""

    def covers(self, finding: str, call: Call) -> bool:
        if self.test and not (call.test.endswith(self.test) and (call.status or 0) >= 400):
            return False
        pattern = ".*".join(map(regex.escape, self.finding.split("*")))
        return bool(regex.fullmatch(pattern, finding))


_RECORDED = "cloud-provider-azure's recordings of the public and Chinese clouds have it"

DEVIATIONS = [
    Deviation(
        "azure *.hardwareProfile.vmSize is *, which its enum lacks",
        "The field's own description says that the enum is deprecated.",
    ),
    Deviation("azure NetworkInterfaces_*: reply*.kind is unknown", _RECORDED),
    Deviation("azure NetworkInterfaces_*: reply*.properties.allowPort25Out is unknown", _RECORDED),
    Deviation("azure PrivateLinkServices_*: reply*.properties.resourceGuid is unknown", _RECORDED),
    Deviation("azure Providers_Get@*: reply.authorizations is unknown", _RECORDED),
]

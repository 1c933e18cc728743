"""Finds each vendor's model: by a variable, or among the packages that models.txt pins."""

import json
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from zipfile import ZipFile

from .aws import Aws
from .azure import Azure
from .azure_sdk import Sdk
from .azure_spec import Specification
from .calls import InputError
from .gce import Gce
from .verdict import Judge

_DISCOVERY = "googleapiclient/discovery_cache/documents/compute.v1.json"


@cache
def aws() -> Aws:
    return Aws()


@cache
def azure() -> Azure:
    if checkout := os.environ.get("KUBEMOOR_AZURE_SPECS"):
        return Azure(Specification(Path(checkout)).operations_at)
    return Azure(Sdk(_wheels("azure_mgmt_*")).operations_at)


@cache
def gce() -> Gce:
    if document := os.environ.get("KUBEMOOR_GCE_DISCOVERY"):
        return Gce(json.loads(Path(document).read_bytes()))
    with ZipFile(_wheels("google_api_python_client")[0]) as wheel:
        return Gce(json.loads(wheel.read(_DISCOVERY)))


def judge_of(cloud: str) -> Judge:
    return CLOUDS[cloud]()


def _wheels(name: str) -> list[Path]:
    folder = Path(sys.prefix) / "models"
    wheels = sorted(folder.glob(f"{name}-*.whl"))
    if not wheels:
        raise InputError(f"{folder} has no {name}; run the judge with `cargo xtask judge`")
    return wheels


CLOUDS: dict[str, Callable[[], Judge]] = {"aws": aws, "azure": azure, "gce": gce}

"""docs/python-api.md lists every public name, with its current signature."""

import ast
import inspect
import re
from pathlib import Path
from typing import get_args

import pytest

import hotseat
from hotseat.client.gateway_client import GatewayClient
from hotseat.lease.options import LeaseOptions, parse_lease_options
from hotseat.lease.request import LeaseRequest
from hotseat.pool.job_options import JobOptions
from hotseat.status import StatusReport, structs

REFERENCE = (Path(__file__).parents[2] / "docs" / "python-api.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^##+ `?([^`\n]+)`?\n(.*?)(?=^##|\Z)", REFERENCE, re.MULTILINE | re.DOTALL))
EXPORTS = {name: getattr(hotseat, name) for name in hotseat.__all__}
EXCEPTION_NAMES = {
    name for name, value in EXPORTS.items() if isinstance(value, type) and issubclass(value, BaseException)
}


def get_public_members(cls):
    return {name: member for name, member in inspect.getmembers(cls) if not name.startswith("_")}


def get_unannotated_signature(function):
    """Return the signature as a caller sees it: without `self` and annotations."""
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def collect_public_api():
    """Return each public object by its heading. A `ProcessPool` method is included only if it differs from `Pool`'s."""
    api = {name: value for name, value in EXPORTS.items() if name not in EXCEPTION_NAMES}
    classes = {"Pool": hotseat.Pool, "Lease": hotseat.Lease, "request": LeaseRequest, "client": GatewayClient}
    for prefix, cls in classes.items():
        api |= {f"{prefix}.{name}": member for name, member in get_public_members(cls).items()}
    for name, method in get_public_members(hotseat.ProcessPool).items():
        pool_method = api.get(f"Pool.{name}")
        if pool_method is None or get_unannotated_signature(method) != get_unannotated_signature(pool_method):
            api[f"ProcessPool.{name}"] = method
    return api


def parse_table(heading):
    """Return the remaining cells of each row, by the name in its first cell."""
    rows = re.findall(r"^\| `(\w+)` \|(.*)\|$", SECTIONS[heading], re.MULTILINE)
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in rows}


PUBLIC_API = collect_public_api()
# Users do not construct a `Lease`, so its constructor is private.
CALLABLE_NAMES = [name for name, value in PUBLIC_API.items() if callable(value) and value is not hotseat.Lease]


def test_headings_match_the_public_names():
    assert set(re.findall(r"^### `(.+)`$", REFERENCE, re.MULTILINE)) == set(PUBLIC_API)


@pytest.mark.parametrize("name", CALLABLE_NAMES)
def test_signature_is_current_and_every_parameter_is_described(name):
    function = PUBLIC_API[name]
    signature = get_unannotated_signature(function)
    _, documented_code, description = re.split(r"```(?:python)?\n", SECTIONS[name], maxsplit=2)
    documented_definition = f"def {documented_code.strip().removeprefix('await ')}: ..."
    expected_definition = f"def {function.__name__}{signature}: ..."
    assert ast.unparse(ast.parse(documented_definition)) == ast.unparse(ast.parse(expected_definition))
    assert documented_code.startswith("await ") == inspect.iscoroutinefunction(function)
    assert [parameter for parameter in signature.parameters if f"`{parameter}`" not in description] == []


def test_request_options_and_their_defaults_are_current():
    parameters = inspect.signature(parse_lease_options).parameters
    defaults = {name: ast.literal_eval(cells[0].strip("`")) for name, cells in parse_table("Request options").items()}
    assert defaults == {name: parameters[name].default for name in LeaseOptions.__optional_keys__}


def test_job_options_are_current():
    job_option_names = JobOptions.__optional_keys__ - LeaseOptions.__optional_keys__
    assert set(parse_table("Job options")) == job_option_names | {"run_timeout", "progress_timeout", "cancel_timeout"}


def test_exceptions_are_current():
    assert set(parse_table("Exceptions")) == EXCEPTION_NAMES


def test_status_fields_and_states_are_current():
    item_classes = {
        "devices": structs.DeviceStatus,
        "models": structs.ModelStatus,
        "seats": structs.ReplicaStatus,
        "leases": structs.LeaseStatus,
        "queue": structs.RequestStatus,
        "workers": structs.WorkerStatus,
    }
    documented_fields = {name: re.findall(r"`([a-z_]+)`", cells[1]) for name, cells in parse_table("Status").items()}
    assert documented_fields == {
        name: list(item_classes[name].__struct_fields__) if name in item_classes else []
        for name in StatusReport.__struct_fields__
    }
    assert set(parse_table("States")) == set(get_args(structs.StateName))

"""Save policies as SavedModels, convert them, and act from them, here or through a server."""

from exporters.formats.specs import ArraySpec, PolicySpec
from exporters.runtime.loader import connect_policy, load_policy
from exporters.saving.background import AsyncPolicySaver
from exporters.saving.conversion import convert_policy
from exporters.saving.saver import PolicySaver, export_policy
from exporters.tf_agents.spec_file import POLICY_SPECS_PBTXT, read_policy_specs
from exporters.tf_agents.time_steps import (
    InputFnAndSpecType,
    InputFnType,
    add_batch_dim,
    rename_spec_with_nest_paths,
    specs_from_collect_data_spec,
)

__all__ = [
    "POLICY_SPECS_PBTXT",
    "ArraySpec",
    "AsyncPolicySaver",
    "InputFnAndSpecType",
    "InputFnType",
    "PolicySaver",
    "PolicySpec",
    "add_batch_dim",
    "connect_policy",
    "convert_policy",
    "export_policy",
    "load_policy",
    "read_policy_specs",
    "rename_spec_with_nest_paths",
    "specs_from_collect_data_spec",
]

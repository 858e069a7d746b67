"""Specs, arrays, and the files and folders of an export."""

SAVED_MODEL_FILE = "saved_model.pb"
POLICY_SPECS_PBTXT = "policy_specs.pbtxt"

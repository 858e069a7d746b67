"""Specs, arrays, and the files and folders of an export."""

SAVED_MODEL_FILE = "saved_model.pb"
# What TensorFlow's loader needs. Without the second it would leave the weights uninitialised.
LOADED_FILES = SAVED_MODEL_FILE, "variables/variables.index"
POLICY_SPECS_PBTXT = "policy_specs.pbtxt"

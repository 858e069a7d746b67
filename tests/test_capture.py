import re

import numpy as np
import pytest

from tests.forking import forked
from tests.helpers import ROOT


@pytest.mark.slow
def test_a_captured_program_takes_its_saved_inputs_and_has_the_form_for_a_gpu(tmp_path):
    forked(ROOT / "benchmarks/capture.py", tmp_path, "--works", "dqn")
    with np.load(tmp_path / "dqn.npz") as file:
        program, updates = str(file["program"]), file["updates"]
        count = sum(name.startswith("input_") for name in file.files)
        shapes = [file[f"input_{index}"].shape for index in range(count)]
    arguments, results = (
        [
            tuple(map(int, re.findall(r"(\d+)x", kind)))
            for kind in re.findall(r"tensor<(.*?)>", side)
        ]
        for side in re.search(r"@main\((.*)\) -> (.*)", program).groups()
    )
    assert arguments == shapes
    assert len(updates) > 20
    assert all(results[output] == shapes[argument] for output, argument in updates)
    assert "optimization_barrier" not in program

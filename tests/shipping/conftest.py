import shutil

import pytest

import exporters
from exporters.formats import versions
from exporters.serving.server_config import write_missing
from tests.toy_policies import Accumulator


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Versions 1 to 4 of a policy whose action is its number times the steps so far."""
    base, policy = tmp_path_factory.mktemp("saved"), Accumulator()
    saver = exporters.PolicySaver(policy)
    for number in range(1, 5):
        policy.factor.assign(number)
        saver.export(base)
    return base


@pytest.fixture
def make_base(saved, tmp_path):
    """Each letter is a version: `l` goes live, and `s` is staged."""

    def make(letters="", name="toy"):
        base = tmp_path / name
        for letter in letters:
            number = versions.Base(base).ledger.highest % 4 + 1

            def write(folder, number=number):
                shutil.copytree(saved / str(number), folder, dirs_exist_ok=True)

            versions.publish(base, write, stage=letter == "s")
            write_missing(base)
        return base

    return make

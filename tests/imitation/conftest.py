import numpy as np
import pytest

import agents_tk as atk
from exporters.formats.specs import ArraySpec, PolicySpec
from exporters.runtime.acting import Actor
from tests.toy_envs import Vault


@pytest.fixture(scope="session")
def vault_expert():
    """A written policy with a memory, which scores 2."""
    spec = atk.EnvSpec.from_spaces(Vault.observation_space, Vault.action_space, masked=True)

    def run(inputs, greedy):
        signal = inputs["observation/pressure"][:, 0] - 1000
        cue = np.where(inputs["observation/clock/0"] == 1, signal > 0, inputs["state"] > 0)
        dial = np.float32(3 + 3 * cue)[:, None]
        return {"action/dial": dial, "action/door": np.int64(cue), "state": np.float32(cue)}

    return Actor(PolicySpec(spec.observation, spec.action, spec.action_mask, ArraySpec(())), run)

import dataclasses

import numpy as np
import pytest

import agents_tk as atk
from agents_tk.runs.run_settings import RunSettings
from agents_tk.settings import AGENT_SETTINGS
from agents_tk.settings.on_policy import PPOSettings
from agents_tk.settings.presets import PRESETS


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("discount", 1.5),
        ("discount", float("nan")),
        ("discount", "0.9"),
        ("learning_rate", -1),
        ("learning_rate", lambda step: 0.1),
        ("clip_range", 0),
        ("dual_clip", 1),
        ("rollout_length", 2.5),
        ("update_epochs", True),
        ("update_epochs", None),
        ("hidden_units", (64, 0)),
        ("hidden_units", 64),
        ("recurrent", True),
        ("normalize_rewards", "no"),
        ("seed", -1),
    ],
)
def test_impossible_values_are_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be .* Received: {name}="):
        atk.PPO("CartPole-v1", **{name: value})


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(TypeError, match="Did you mean `learning_rate`"):
        atk.PPO("CartPole-v1", learning_rat=0.1)


def test_numpy_and_float_counts_become_plain_values():
    settings = PPOSettings(rollout_length=1e3, hidden_units=[np.int64(8)], discount=np.float32(1))
    assert repr((settings.rollout_length, settings.hidden_units, settings.discount)) == (
        "(1000, (8,), 1.0)"
    )


def test_presets_hold_only_valid_settings():
    run_names = {field.name for field in dataclasses.fields(RunSettings)}
    for agent, presets in PRESETS.items():
        for values in presets.values():
            run = RunSettings(**{k: v for k, v in values.items() if k in run_names})
            settings = AGENT_SETTINGS[agent](
                **{k: v for k, v in values.items() if k not in run_names}
            )
            assert values.items() <= (vars(run) | vars(settings)).items()

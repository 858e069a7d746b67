import numpy as np
import pytest
from gymnasium import spaces

import agents_tk as atk
from agents_tk.core.specs import MAX_DEPTH, require_match
from exporters import ArraySpec
from tests.toy_envs import TWO, UNIT


def nested(depth):
    return spaces.Tuple([nested(depth - 1)]) if depth else UNIT


def test_spaces_become_plain_nests_of_array_specs():
    observation = spaces.Dict(
        z=spaces.Box(0, 1, (2,), np.float64),
        a=spaces.Tuple([spaces.Discrete(19, start=2)]),
        action_mask=spaces.MultiBinary(5),
    )
    spec = atk.EnvSpec.from_spaces(observation, spaces.MultiDiscrete([2, 3], start=[1, -1]))
    assert spec == atk.EnvSpec(
        {"a": (ArraySpec((), "int64", 2, 20, True),), "z": ArraySpec((2,), "float32", 0, 1)},
        ArraySpec((2,), "int64", [1, -1], [2, 1], True),
        ArraySpec((5,), "bool"),
    )


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Text(5), "`observation` has the unsupported space Text"),
        (spaces.Dict(path=spaces.Sequence(TWO)), "`observation/path` has the unsupported space"),
        (spaces.OneOf([TWO, UNIT]), "unsupported space OneOf"),
        (spaces.Dict({1: UNIT}), "has the key 1"),
        (spaces.Dict({"a/b": UNIT, "a": spaces.Dict(b=UNIT)}), "the name `observation/a/b`"),
        (spaces.Dict(view=UNIT, orders=spaces.Text(5)), "`observation/orders`.*FilterObservation"),
        (spaces.Tuple([]), "empty Tuple"),
        (spaces.Box(0, 1, (0,)), r"empty shape \(0,\)"),
        (spaces.Discrete(10**9), "1000000000 categories, and the limit is 65536"),
        (nested(MAX_DEPTH + 1), "nested more than 16 deep"),
    ],
)
def test_unsupported_spaces_are_named(space, message):
    with pytest.raises(ValueError, match=message):
        atk.EnvSpec.from_spaces(space, TWO)


def test_a_mask_needs_a_discrete_choice():
    with pytest.raises(ValueError, match="no discrete choice to mask"):
        atk.EnvSpec.from_spaces(UNIT, UNIT, masked=True)


def test_only_the_bounds_of_measurements_may_differ():
    spec = atk.EnvSpec.from_spaces(UNIT, UNIT)
    wide = spaces.Box(-9, 9, (1,))
    require_match(spec, atk.EnvSpec.from_spaces(wide, UNIT))
    with pytest.raises(ValueError, match=r"`action` is float32\[1\] in -1 to 1 in the policy"):
        require_match(spec, atk.EnvSpec.from_spaces(UNIT, wide))

import numpy as np
import pytest
import tensorflow as tf

from agents_tk.envs import check_env
from tests.toy_envs import TensorCounter


def replacing(position, change):
    def sabotage(*results):
        return tuple(change(x) if index == position else x for index, x in enumerate(results))

    return sabotage


def with_python_if(*results):
    return results if results[0][0] > 0 else None


@pytest.mark.parametrize(
    ("sabotage", "message"),
    [
        (lambda *results: results[:4], r"`step` must return \(state, .* Received: 4 values"),
        (
            replacing(0, lambda x: tf.cast(x, tf.int32)),
            "must keep the structure, shapes and dtypes",
        ),
        (replacing(1, tf.transpose), r"`observation` must have shape \(13, 1\)"),
        (replacing(1, lambda x: x - 3), "Env 0, step 1: `observation` is -2.0, outside its space"),
        (replacing(2, lambda x: tf.ones((13, 2))), r"`reward` must have shape \(13,\).* Sum"),
        (replacing(2, lambda x: np.nan), "`reward` must be finite"),
        (replacing(2, lambda x: tf.random.normal((13,))), "two results for the same arguments"),
        (with_python_if, "runs eagerly but does not compile"),
        (replacing(1, lambda x: x.numpy()), "runs eagerly but does not compile"),
    ],
)
def test_checker_names_each_kind_of_fault(sabotage, message):
    with pytest.raises(ValueError, match=message):
        check_env(TensorCounter(sabotage=sabotage), steps=5)


def test_checker_finds_a_live_step_without_a_legal_action():
    env = TensorCounter()
    env.action_mask = lambda time: tf.stack([time != 2, time != 2], axis=1)
    with pytest.raises(ValueError, match="step 2: `action_mask` allows no action"):
        check_env(env)

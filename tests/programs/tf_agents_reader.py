"""Plays recorded observations through exports, with TF-Agents' own loader and Python.

Each folder has `steps.npz`, the export `policy`, and `checkpoint_7` and `later` with other weights.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tf_agents.policies import policy_loader
from tf_agents.policies.py_tf_eager_policy import SavedModelPyTFEagerPolicy
from tf_agents.trajectories import TimeStep


def play(policy, steps, batched):
    """Plays the episode twice, so the second relies on the state being cleared at a first step."""
    spec = policy.time_step_spec.observation
    leaves = list(zip(tf.nest.flatten(spec), steps, strict=True))
    rows, actions = slice(None) if batched else 0, []
    batch_shape = steps[0].shape[1:2] if batched else ()
    state = policy.get_initial_state(batch_shape[0] if batched else 1)
    for time in [*range(len(steps[0]))] * 2:
        values = [np.asarray(column[time, rows], leaf.dtype) for leaf, column in leaves]
        step = TimeStep(
            np.full(batch_shape, min(time, 1), np.int32),
            np.zeros(batch_shape, np.float32),
            np.ones(batch_shape, np.float32),
            tf.nest.pack_sequence_as(spec, values),
        )
        action, state, _ = policy.action(step, state)
        actions.append(tf.nest.flatten(action))
    return [np.array(column[len(steps[0]) :]) for column in zip(*actions, strict=True)]


for folder in map(Path, sys.argv[1:]):
    saved, checkpoint, later = (str(folder / x) for x in ("policy", "checkpoint_7", "later"))
    steps = list(np.load(folder / "steps.npz").values())
    batched = SavedModelPyTFEagerPolicy(saved, load_specs_from_pbtxt=True, batch_time_steps=False)
    np.savez(folder / "batched.npz", *play(batched, steps, True))
    batched.update_from_checkpoint(checkpoint)
    assert batched.get_train_step_from_last_restored_checkpoint_path() == 7
    np.savez(folder / "updated.npz", *play(batched, steps, True))
    batched.update_from_checkpoint(saved)
    np.savez(folder / "restored.npz", *play(batched, steps, True))
    single = policy_loader.load(saved)
    counters = single.get_train_step(), single.get_metadata()["env_steps"]
    np.savez(folder / "single.npz", *play(single, steps, False))
    np.savez(folder / "counters.npz", *counters)
    policy_loader.materialize_saved_model(saved, checkpoint, later)

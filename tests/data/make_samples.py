"""Writes a small sample of each stored format into a new folder, with the answers to expect."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import agents_tk as atk
from tests.toy_envs import Vault

QUESTIONS = {
    "run": {"observation": 2, "action_mask": [False, False, True, True]},
    "vault": {
        "observation": {"pressure": [1001.0, 999.5], "clock": [1, 0.0]},
        "action_mask": [True, True, False, True],
    },
}


def answer(policy, name):
    """Returns the action and the state as flat numbers."""
    return np.hstack(tf.nest.flatten(policy.act(**QUESTIONS[name]))).tolist()


def main(folder):
    folder.mkdir()
    flags = "--steps 16 --num-envs 2 --rollout-length 4 --hidden-units 3 --seed 0 --quiet"
    command = f"train GridWorld-v0 {flags} --recurrent gru --recurrent-units 2 --out".split()
    subprocess.run([sys.executable, "-m", "agents_tk", *command, folder / "run"], check=True)
    shutil.rmtree(folder / "run" / "tensorboard")

    agent = atk.PPO(Vault, seed=0, hidden_units=[3], recurrent="lstm", recurrent_units=2)
    agent.fit(Vault, 1, verbose=0)
    agent.save(folder / "vault" / "agent.keras")
    agent.export(folder / "vault" / "policy")

    expected = {}
    for name in QUESTIONS:
        agent = keras.saving.load_model(folder / name / "agent.keras")
        expected[name] = {
            "answer": answer(agent, name),
            "env_steps": int(agent.env_steps.numpy()),
            "optimizer_sum": sum(float(np.abs(v).sum()) for v in agent.optimizer.variables),
        }
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

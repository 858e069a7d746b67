"""Writes a small sample of each stored format into a new folder, with the answers to expect."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces, wrappers

import agents_tk as atk
import exporters
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.recipe import Recipe
from agents_tk.runs.sweeps.space import Space
from agents_tk.runs.sweeps.state import Sweep, SweepFolder
from tests.toy_envs import Bandit, Vault

DREAMER = {"warmup_steps": 0, "recurrent_units": 2, "recurrent_blocks": 2, "latents": 1}
AGENTS = {
    "vault": (atk.PPO, Vault, {"recurrent": "lstm", "recurrent_units": 2}),
    "dqn": (atk.DQN, "GridWorld-v0", {"warmup_steps": 0, "dueling": True, "quantiles": 2}),
    "pqn": (atk.PQN, "GridWorld-v0", {}),
    "impala": (atk.IMPALA, "GridWorld-v0", {}),
    "alphazero": (atk.AlphaZero, "tictactoe", {"simulations": 2}),
    "sac": (atk.SAC, "Pendulum-v1", {"warmup_steps": 0}),
    "td3": (atk.TD3, "Pendulum-v1", {"warmup_steps": 0}),
    "dreamer": (atk.Dreamer, "Pendulum-v1", DREAMER),
    "counts": (atk.PPO, "Pendulum-v1", {"intrinsic_reward": "counts"}),
}
PICTURES = functools.partial(Bandit, spaces.Box(0, 255, (8, 8, 1), np.uint8))
REPLAY = {"replay_capacity": 8, "warmup_steps": 8, "rollout_length": 4, "pixel_storage": "host"}
INPUTS = {
    "alphazero": {"observation": {"observation": np.zeros((3, 3, 2))}, "action_mask": [True] * 9},
    "run": {"observation": 2, "action_mask": [False, False, True, True]},
    "vault": {
        "observation": {"pressure": [1001.0, 999.5], "clock": [1, 0.0]},
        "action_mask": [True, True, False, True],
    },
    **{
        name: {"observation": 2, "action_mask": [True, False, True, True]}
        for name in ("dqn", "pqn", "impala")
    },
    **{name: {"observation": [0.6, 0.8, -1.0]} for name in ("sac", "td3", "dreamer", "counts")},
}


def answer(policy, name):
    """Returns the action and the state as flat numbers."""
    return np.hstack(tf.nest.flatten(policy.act(**INPUTS[name]))).tolist()


def total(variables):
    return sum(float(np.abs(variable).sum()) for variable in variables)


def make_player(seed):
    return atk.PPO("tictactoe", seed=seed, hidden_units=[], rollout_length=8)


def make_league(folder):
    roles = {"main_exploiters": 0, "league_exploiters": 0}
    return atk.League("tictactoe", make_player, snapshot_steps=1, folder=folder, **roles)


def make_curriculum(folder):
    def make_agent(seed):
        return atk.PPO("GridWorld-v0", seed=seed, hidden_units=[], rollout_length=2)

    variants, distillation = {"maze": "GridWorld-v0"}, {"rollout_length": 2}
    return atk.Curriculum(variants, make_agent, distillation=distillation, folder=folder)


def write_imitation(folder):
    (curriculum := make_curriculum(folder / "curriculum")).fit(1, 1, 1, verbose=0)
    curriculum.student.evaluate("GridWorld-v0", episodes=2, record=folder / "recording.npz")
    vae = atk.world_models.BetaVAE(1, hidden_units=[2], seed=0)
    vae.fit(np.eye(2), verbose=0)
    vae.save(folder / "vae.keras")


def wrapped_pendulum():
    env = wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))
    return wrappers.RescaleAction(env, np.float32(0), np.float32(1))


def write_wrapped(folder):
    agent = atk.PPO(wrapped_pendulum, seed=0, hidden_units=[3], rollout_length=8)
    agent.fit(wrapped_pendulum, 1, verbose=0)
    agent.save(folder / "agent.keras")
    policy = exporters.load_policy(agent.export(folder / "policy"))
    expected = {"agent": answer(agent, "sac"), "policy": answer(policy, "sac")}
    expected["seen"] = total(agent.policy.seen.rows.values())
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def scaling_inputs():
    """The constant is a little off, the codes are small, and the last float is far out."""
    codes = np.arange(2 * 25).reshape(2, 5, 5, 1) % 4
    return {"codes": codes, "floats": [[9.8, 1e-6, 50.0], [9.81, -1e-6, -900.0]]}


def write_scaling(folder):
    """Agents whose inputs and rewards each release has scaled in its own way."""
    floats = spaces.Box(np.float32([9.81, -1e-6, 40]), np.float32([9.81, 1e-6, 60]))
    space = spaces.Dict(codes=spaces.Box(0, 255, (5, 5, 1), np.uint8), floats=floats)
    mixed = functools.partial(Bandit, space, spaces.Box(-1, 1, (1,)), lambda *_: 1000.0)
    flat = functools.partial(Bandit, floats, spaces.Box(-1, 1, (1,)))
    own = keras.Sequential([keras.layers.Normalization(mean=[9, 0, 50], variance=[1, 1, 25])])
    settings = {"seed": 0, "hidden_units": [], "warmup_steps": 0, "updates_per_step": 1 / 32}
    agents = {
        "pixels": (atk.SAC(mixed, **settings), mixed, scaling_inputs()),
        "own": (atk.TD3(flat, encoder=own, **settings), flat, scaling_inputs()["floats"]),
    }
    expected = {}
    for name, (agent, env, observation) in agents.items():
        agent.fit(env, 64, verbose=0)
        agent.save(folder / f"{name}.keras")
        expected[name] = agent.act(observation)[0].tolist()
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def write_clone(folder):
    """An agent in the midst of its pull back to a clone, with a unit and an offset of rewards."""
    env = functools.partial(Bandit, reward=lambda _, action: 1e6 + 1e3 * action)
    agent = atk.PQN(env, seed=0, hidden_units=[], rollout_length=4)
    atk.imitate(agent, (np.float32([[-1], [1]]), np.array([0, 1])), epochs=1, verbose=0)
    agent.fit(env, 128, verbose=0)
    agent.save(folder / "agent.keras")
    expected = {"weights": total(agent.weights), "clone": total(agent.policy.anchor.weights)}
    expected["reward"] = float(agent.reward_unit(tf.constant(1e6)))
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def write_options(folder):
    """The record of a run whose env has options and figures, and an agent of that env."""
    options = {"layout": ["S.G"], "max_episode_steps": 5}
    values = {"env": "GridWorld-v0", "seed": 0, "env_options": options, "info_keys": {"a": "sum"}}
    RunFolder(folder).save_recipe(Recipe.resolve(values))
    atk.PQN("GridWorld-v0", env_options=options, seed=0, hidden_units=[]).save(
        folder / "agent.keras"
    )


def write_chosen(folder):
    """An annealed run with a setting at "auto", and the record of a sweep that has not begun."""
    flags = "--agent dqn --steps 64 --num-envs 2 --rollout-length 16 --hidden-units 3 --seed 0"
    flags += " --warmup-steps 0 --replay-capacity 64 --batch-size 4 --keep-checkpoints 1 --quiet"
    command = f"train GridWorld-v0 {flags} --out".split()
    subprocess.run([sys.executable, "-m", "agents_tk", *command, folder], check=True)
    for part in ("tensorboard", "control", "policy", "checkpoints"):
        shutil.rmtree(folder / part, ignore_errors=True)
    (folder / ".lock").unlink()
    agent = keras.saving.load_model(folder / "agent.keras")
    expected = {"answer": answer(agent, "dqn"), "weights": total(agent.weights)}
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    space = Space.resolve({"env": "GridWorld-v0", "seed": 0, "sweep": {"discount": [0.9, 0.99]}})
    SweepFolder(folder).save(Sweep(space, 2, prune=True))


def main(folder):
    folder.mkdir()
    write_chosen(folder / "chosen")
    write_options(folder / "options")
    write_scaling(folder / "scaling")
    write_clone(folder / "clone")
    write_wrapped(folder / "wrapped")
    if "--wrapped" in sys.argv:
        return
    flags = "--steps 16 --num-envs 2 --rollout-length 4 --hidden-units 3 --seed 0 --quiet"
    flags += " --keep-checkpoints 1"
    command = f"train GridWorld-v0 {flags} --recurrent gru --recurrent-units 2 --out".split()
    subprocess.run([sys.executable, "-m", "agents_tk", *command, folder / "run"], check=True)
    for part in ("tensorboard", "control", "checkpoints/best"):
        shutil.rmtree(folder / "run" / part, ignore_errors=True)

    for name, (kind, env, settings) in AGENTS.items():
        agent = kind(env, seed=0, hidden_units=[3], **settings)
        agent.fit(env, 1, verbose=0)
        agent.save(folder / name / "agent.keras")
        agent.export(folder / name / "policy")

    encoder = keras.Sequential([keras.layers.Rescaling(1 / 255)])
    agent = atk.DQN(PICTURES, seed=0, encoder=encoder, hidden_units=[], prioritized=True, **REPLAY)
    agent.fit(PICTURES, 4, num_envs=1, verbose=0)
    atk.CheckpointManager(folder / "replay").save_checkpoint(agent)
    make_league(folder / "league").fit(1, num_envs=2, verbose=0)
    (agent := make_player(0)).fit("tictactoe", 1, num_envs=2, verbose=0)
    agent.save(folder / "self-play.keras")
    write_imitation(folder)
    for lock in folder.rglob(".lock"):
        lock.unlink()

    expected = {}
    for name in INPUTS:
        agent = keras.saving.load_model(folder / name / "agent.keras")
        expected[name] = {
            "answer": answer(agent, name),
            "env_steps": int(agent.env_steps.numpy()),
            "weight_sum": total(agent.weights),
            "optimizer_sum": total(agent.optimizer.variables),
        }
    expected["vae"] = total(keras.saving.load_model(folder / "vae.keras").trainable_weights)
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

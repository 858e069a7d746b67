"""Tuned values for well-known envs."""

from typing import Any

DEFAULT_STEPS = 200_000
# Against itself it always scores about the same, so it is also scored against a random player.
_GAME = {"validation_episodes": 200}
# The convolutional encoder ends in a hidden layer already.
_ATARI = {"steps": 10_000_000, "hidden_units": (), "reward_clip": 1.0}
_ATARI_PPO = {
    **_ATARI,
    "standardize_pixels": True,
    "rollout_length": 64,
    "update_epochs": 3,
    "minibatches": 4,
    "learning_rate": 3e-4,
    "discount": 0.99,
}
_MINATAR_GAMES = "Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"
_MINATAR = {"steps": 4_000_000, "num_envs": 128, "hidden_units": (), "minibatches": 8}


def _for_minatar(**values: Any) -> dict[str, dict[str, Any]]:
    return {f"gymnax/{game}-MinAtar": _MINATAR | values for game in _MINATAR_GAMES}


# By agent, then by env. `benchmarks/` measures all but Atari's and HalfCheetah's, IMPALA's only
# with workers, and of MinAtar and Brax only Asterix, Breakout and hopper.
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "ppo": {
        "CartPole-v1": {"steps": 100_000},
        "CartPoleNoVelocity-v1": {
            "steps": 300_000,
            "recurrent": "gru",
            "discount": 0.99,
            "update_epochs": 4,
            "entropy_coefficient": 0.0,
        },
        "tictactoe": {
            "steps": 1_000_000,
            "num_envs": 256,
            "hidden_units": (128, 128),
            "activation": "relu",
            "learning_rate": 2e-3,
            "update_epochs": 4,
            "discount": 0.99,
            "entropy_coefficient": 0.3,
            **_GAME,
        },
        "Acrobot-v1": {"steps": 1_000_000},
        "Pendulum-v1": {"steps": 300_000, "discount": 0.95, "initial_log_std": -0.5},
        "LunarLander-v3": {"steps": 1_000_000},
        "Taxi-v4": {"steps": 1_000_000, "discount": 0.99, "update_epochs": 4},
        "Hopper-v5": {
            "steps": 1_000_000,
            "minibatches": 16,
            "learning_rate": 5e-4,
            "discount": 0.993,
            "gae_lambda": 0.98,
            "initial_log_std": -0.3,
        },
        "ALE/*": _ATARI_PPO,
        "ALE/Pong-v5": {**_ATARI_PPO, "steps": 3_000_000},
        **_for_minatar(
            rollout_length=64,
            update_epochs=3,
            learning_rate=2e-3,
            discount=0.995,
            entropy_coefficient=0.02,
        ),
        # It has hardly any chance, so a policy that stops exploring repeats one game for good.
        "gymnax/Breakout-MinAtar": {
            **_MINATAR,
            "steps": 10_000_000,
            "num_envs": 64,
            "rollout_length": 64,
            "update_epochs": 3,
            "learning_rate": 1e-3,
            "discount": 0.99,
            "entropy_coefficient": 0.1,
        },
        "brax/*": {
            "steps": 2_000_000,
            "num_envs": 128,
            "rollout_length": 32,
            "minibatches": 16,
            "learning_rate": 1e-3,
            "discount": 0.993,
            "gae_lambda": 0.97,
            "initial_log_std": -0.3,
        },
        # With a shorter horizon, it rushes at each fruit and traps itself.
        "jumanji/Snake-v1": {
            "steps": 10_000_000,
            "num_envs": 128,
            "rollout_length": 64,
            "hidden_units": (128,),
            "activation": "relu",
            "minibatches": 8,
            "update_epochs": 3,
            "learning_rate": 2e-3,
            "discount": 0.999,
            "gae_lambda": 0.9,
            "entropy_coefficient": 0.003,
        },
    },
    "dqn": {
        "CartPole-v1": {"steps": 50_000},
        "Acrobot-v1": {"steps": 100_000},
        "MountainCar-v0": {"steps": 120_000},
        "LunarLander-v3": {"steps": 200_000},
        "ALE/*": {
            **_ATARI,
            "num_envs": 4,
            "learning_rate": 1e-4,
            "batch_size": 32,
            "warmup_steps": 20_000,
            "target_update_period": 250,
            "final_epsilon": 0.01,
            "epsilon_decay_steps": 250_000,
        },
    },
    "alphazero": {
        "tictactoe": {
            "steps": 1_000_000,
            "num_envs": 256,
            "random_moves": 0.3,
            "discount": 0.95,
            "learning_rate": 2e-3,
            **_GAME,
        },
        "connect_four": {
            "steps": 1_500_000,
            "num_envs": 256,
            "rollout_length": 32,
            "hidden_units": (256, 256),
            **_GAME,
        },
        "pgx/othello": {
            "steps": 2_000_000,
            "num_envs": 256,
            "rollout_length": 64,
            "hidden_units": (128,),
            "learning_rate": 1e-3,
            "random_moves": 0.1,
            "value_lambda": 0.9,
            **_GAME,
        },
    },
    "dreamer": {
        "CartPole-v1": {
            "steps": 16_000,
            "num_envs": 4,
            "free_nats": 0.1,
            "reconstruction_coefficient": 3.0,
        },
        "Pendulum-v1": {"steps": 10_000, "num_envs": 4, "discount": 0.98},
    },
    "impala": {"CartPole-v1": {"steps": 1_000_000, "anneal_learning_rate": True}},
    "pqn": {
        "CartPole-v1": {"steps": 500_000},
        **_for_minatar(
            rollout_length=32,
            update_epochs=2,
            learning_rate=1e-3,
            epsilon_decay_steps=300_000,
            final_epsilon=0.01,
        ),
        # One random move can lose the game, and a low λ keeps that out of earlier moves' targets.
        "gymnax/Breakout-MinAtar": {
            **_MINATAR,
            "steps": 10_000_000,
            "rollout_length": 32,
            "update_epochs": 2,
            "learning_rate": 1e-3,
            "epsilon_decay_steps": 1_000_000,
            "final_epsilon": 0.01,
            "q_lambda": 0.3,
        },
    },
    "sac": {
        "Pendulum-v1": {"steps": 20_000},
        "MountainCarContinuous-v0": {"steps": 50_000},
        "HalfCheetah-v5": {
            "steps": 100_000,
            "num_envs": 1,
            "warmup_steps": 10_000,
            "learning_rate": 5e-4,
            "anneal_learning_rate": False,
            "batch_size": 256,
            "n_step": 1,
            "target_update_rate": 0.005,
            "temperature": 1.0,
            "correlated_steps": 0,
        },
    },
    "td3": {
        "Pendulum-v1": {
            "steps": 20_000,
            "discount": 0.98,
            "hidden_units": (128, 128),
            "batch_size": 128,
            "learning_rate": 1e-3,
        }
    },
}


def find_preset(agent: str, env: str) -> dict[str, Any]:
    """Returns the settings for this env, or for its whole namespace, or none."""
    presets = PRESETS.get(agent, {})
    return presets.get(env, presets.get(f"{env.rpartition('/')[0]}/*", {}))

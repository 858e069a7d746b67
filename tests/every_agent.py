"""A small agent of each kind, for tests that must leave none out."""

import agents_tk as atk
from agents_tk.settings import CLASS_NAMES

KINDS = list(CLASS_NAMES.values())
ENVS = dict.fromkeys(KINDS, "CartPole-v1") | {
    "SAC": "Pendulum-v1",
    "TD3": "Pendulum-v1",
    "AlphaZero": "tictactoe",
}


def make(kind, env=None, **settings):
    if kind == "Distiller":
        return atk.Distiller(make("PPO"), make("PPO"))
    if kind == "Dreamer":
        settings |= {"recurrent_units": 8, "recurrent_blocks": 2, "latents": 2}
    if kind in ("DQN", "SAC", "TD3", "Dreamer", "IQL", "NeuralBandit"):
        settings |= {"replay_capacity": 2000}
    sizes = {} if kind == "LinearBandit" else {"hidden_units": [8]}
    return getattr(atk, kind)(env or ENVS[kind], **{"seed": 0} | sizes | settings)

"""Compiled envs and games, their wrappers and their checker; JAX, Atari, Godot and PettingZoo."""

from agents_tk.envs.adapters.atari import make_atari
from agents_tk.envs.adapters.godot import Godot
from agents_tk.envs.adapters.petting_zoo import from_pettingzoo
from agents_tk.envs.builtin.acrobot import Acrobot
from agents_tk.envs.builtin.boards import ConnectFour, TicTacToe
from agents_tk.envs.builtin.cartpole import CartPole
from agents_tk.envs.builtin.grid_world import GridWorld
from agents_tk.envs.builtin.mountain_car import MountainCar, MountainCarContinuous
from agents_tk.envs.builtin.pendulum import Pendulum
from agents_tk.envs.checker import check_env
from agents_tk.envs.jax_envs.loading import from_jax
from agents_tk.envs.mixing import mix
from agents_tk.envs.registry import make
from agents_tk.envs.strategy import WithStrategy
from agents_tk.envs.versus import Versus
from agents_tk.envs.wrappers import ClipReward, FrameStack, TimeLimit

__all__ = [
    "Acrobot",
    "CartPole",
    "ClipReward",
    "ConnectFour",
    "FrameStack",
    "Godot",
    "GridWorld",
    "MountainCar",
    "MountainCarContinuous",
    "Pendulum",
    "TicTacToe",
    "TimeLimit",
    "Versus",
    "WithStrategy",
    "check_env",
    "from_jax",
    "from_pettingzoo",
    "make",
    "make_atari",
    "mix",
]

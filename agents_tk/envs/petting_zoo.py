"""PettingZoo's envs, played by one policy for all their agents."""

import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from agents_tk.envs.masks import find_mask
from agents_tk.envs.vector_env import IDLE_KEY
from exporters.arrays import MASK_KEY, split_mask


def is_petting_zoo(env: Any) -> bool:
    """Whether it is one of theirs, which means that the package has been imported."""
    module = sys.modules.get("pettingzoo")
    return module is not None and isinstance(env, module.AECEnv | module.ParallelEnv)


def from_pettingzoo(env: Any, team_reward: bool = False) -> gymnasium.Env | VectorEnv:
    """Adapts a PettingZoo env whose agents have the same spaces. `fit` does this by itself.

    Args:
        env: A parallel env, each of whose agents becomes one env. Or a turn-based one, in each of
            whose episodes one agent is learnt from, while the same policy plays the others.
        team_reward: Whether each agent gets the mean of all the agents' rewards.
    """
    if not is_petting_zoo(env):
        raise TypeError(f"`env` must be a PettingZoo `AECEnv` or `ParallelEnv`. Received: {env!r}")
    first, *others = env.possible_agents
    for agent in others:
        for kind in (env.observation_space, env.action_space):
            if kind(agent) != kind(first):
                raise ValueError(
                    f"One policy plays all agents, but {first!r} has {kind(first)}, and {agent!r} "
                    f"has {kind(agent)}. Pad them alike, as SuperSuit's wrappers do."
                )
    return (TurnBased if hasattr(env, "last") else _Parallel)(env, bool(team_reward))


class TurnBased(gymnasium.Env):
    """One agent's view, from a random seat.

    Attributes:
        policy: What plays the other seats, by drawing its actions. None plays at random.
    """

    def __init__(self, env: Any, team_reward: bool) -> None:
        self._env, self._team_reward = env, team_reward
        self.observation_space = env.observation_space(env.possible_agents[0])
        self.action_space = env.action_space(env.possible_agents[0])
        self.policy: Any = None
        self._states: dict[Any, Any] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        for _ in range(1000):  # An episode may end before the seat has had a turn.
            self._env.reset(seed=int(self.np_random.integers(2**31)))
            seats = self._env.possible_agents
            self._seat, self._states = seats[self.np_random.integers(len(seats))], {}
            observation, _, terminated, truncated, info = self._await_turn(0.0)
            if not (terminated or truncated):
                return observation, info
        raise ValueError("The env has ended 1,000 times before the agent in question had a turn.")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._await_turn(self._play(action))

    def close(self) -> None:
        self._env.close()

    def _play(self, action: Any) -> float:
        self._env.step(action)
        rewards = self._env.rewards
        if self._team_reward:
            return sum(rewards.values()) / len(self._env.possible_agents)
        return rewards.get(self._seat, 0.0)

    def _await_turn(self, reward: float) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        while self._env.agents:
            observation, _, terminated, truncated, info = self._env.last()
            if (agent := self._env.agent_selection) == self._seat:
                return observation, reward, terminated, truncated, info
            if terminated or truncated:
                self._env.step(None)
            else:
                reward += self._play(self._choose(agent, observation, info))
        return self.observation_space.sample(), reward, True, False, {}

    def _choose(self, agent: Any, observation: Any, info: Any) -> Any:
        mask = find_mask(observation, info, None)
        if self.policy is None:
            self.action_space.seed(int(self.np_random.integers(2**31)))
            is_simple = mask is not None and isinstance(self.action_space, spaces.Discrete)
            return self.action_space.sample(np.asarray(mask, np.int8) if is_simple else None)
        state = self._states.get(agent)
        action, self._states[agent] = self.policy.act(
            split_mask(observation)[0], state, mask, False
        )
        return action


class _Parallel(VectorEnv):
    """An agent that has left, or has not yet come, is idle. The env restarts once all have left."""

    def __init__(self, env: Any, team_reward: bool) -> None:
        self._env, self._team_reward, self._agents = env, team_reward, list(env.possible_agents)
        self.num_envs, self.metadata = (
            len(self._agents),
            {"autoreset_mode": AutoresetMode.SAME_STEP},
        )
        self.single_observation_space = env.observation_space(self._agents[0])
        self.single_action_space = env.action_space(self._agents[0])
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._show(*self._env.reset(seed=seed))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        acting = set(self._env.agents)
        rows = zip(self._agents, iterate(self.action_space, actions), strict=True)
        seen, rewards, *ends, infos = self._env.step({key: x for key, x in rows if key in acting})
        if self._team_reward:
            rewards = dict.fromkeys(rewards, sum(rewards.values()) / self.num_envs)
        columns = [np.array([x.get(key, 0) for key in self._agents]) for x in (rewards, *ends)]
        observation, info = self._show(seen, infos) if self._env.agents else self.reset()
        info["final_obs"] = [seen.get(agent) for agent in self._agents]
        info["final_info"] = {MASK_KEY: [infos.get(x, {}).get(MASK_KEY) for x in self._agents]}
        info[IDLE_KEY] = np.array([agent not in acting for agent in self._agents])
        return observation, columns[0], columns[1], columns[2], info

    def close_extras(self, **_: Any) -> None:
        self._env.close()

    def _show(self, seen: dict[Any, Any], infos: dict[Any, Any]) -> tuple[Any, dict[str, Any]]:
        # An idle row is never learnt from, but must be a legal one.
        shown = [x if x in self._env.agents else self._env.agents[0] for x in self._agents]
        space: Any = self.single_observation_space
        room: Any = create_empty_array(space, self.num_envs)
        batch = concatenate(space, [seen[x] for x in shown], room)
        masks = [infos.get(agent, {}).get(MASK_KEY) for agent in shown]
        return batch, {} if masks[0] is None else {MASK_KEY: masks}

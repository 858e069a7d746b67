"""Playing a greedy episode, and keeping every step of it."""

from typing import Any, NamedTuple

import numpy as np

from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest
from agents_tk.envs.source import EnvSource
from agents_tk.training import baselines
from agents_tk.training.adapter import PolicyAdapter
from agents_tk.training.evaluation import prepare_to_score
from exporters.runtime.acting import drawing_from


class Episode(NamedTuple):
    """Each part leads with the steps. `state` is a trained policy's, before each."""

    observation: Nest
    action_mask: Nest
    state: Nest
    action: Nest
    reward: np.ndarray


class EpisodePlayer:
    """Plays one env, or follows the first of a vector env's.

    Attributes:
        policy: What acts on batches of the env's values.
    """

    def __init__(self, policy: Any, source: EnvSource, seed: int) -> None:
        prepare_to_score(source)
        self._is_trained, self._source = baselines.is_trained(policy), source
        policy = baselines.for_env(policy, source, seed)
        self.policy = PolicyAdapter(policy, source)
        self._envs = source.batch(source.count(None, default=1), policy)

    def play(self, seed: int, most_steps: int) -> Episode:
        """Returns the episode that this seed starts, or its first steps."""
        envs, state = self._envs, None
        rows: list[Episode] = []
        memory: Nest = ()
        self._source.claim()
        with self.policy.playing(envs), drawing_from(seed), envs.scoring(seed, 1) as step:
            for _ in range(most_steps):
                mask = step.action_mask if envs.spec.action_mask else None
                action, after = self.policy.act(step.observation, state, mask, True)
                if self._is_trained:
                    memory = state if rows else map_nest(np.zeros_like, after)
                outcome = envs.step(action)
                row = Episode(
                    step.observation, step.action_mask, memory, action, outcome.counted_reward
                )
                rows.append(map_nest(lambda x: np.array(x[0]), row))
                if outcome.terminated[0] or outcome.truncated[0]:
                    break
                step, state = outcome.following_step, after
        return map_nest(lambda *steps: np.stack(steps), *rows)

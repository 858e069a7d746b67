"""The three roles in a league (Vinyals et al. 2019): whom each plays, and when it is frozen."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from agents_tk.algorithms.agent import Agent
from agents_tk.collectors.selfplay.arena import Arena
from agents_tk.collectors.selfplay.matchmaking import Matchmaker, freeze
from agents_tk.collectors.selfplay.pool import Pool, Snapshot, Standing
from agents_tk.envs.game import Game

SELF_PLAY_SHARE = 0.35
# An exploiter is frozen once it beats all its opponents this often, or after this many rounds.
TARGET_WIN_RATE, MOST_ROUNDS = 0.7, 2


@dataclasses.dataclass
class Roster:
    """What the members of a league share."""

    game: Game | str
    priority: tuple[float, float]
    pool: Pool = dataclasses.field(default_factory=Pool)
    members: list["Member"] = dataclasses.field(default_factory=list)


class Member(Matchmaker):
    """A league exploiter: it plays the whole pool by priority, and is sometimes reset."""

    reset_chance = 0.25

    def __init__(self, name: str, agent: Agent, league: Roster) -> None:
        super().__init__()
        self.name, self.agent, self._league = name, agent, league
        self.arena: Arena = Arena(league.game, agent)
        counters = {id(agent.iterations), id(agent.env_steps)}
        variables = [
            x for x in (*agent.weights, *agent.optimizer.variables) if id(x) not in counters
        ]
        self._start = [(variable, np.array(variable.numpy())) for variable in variables]

    @property
    def standing(self) -> Standing:
        return self._pool.standings.setdefault(self.name, Standing())

    @property
    def _pool(self) -> Pool:
        return self._league.pool

    def as_it_is(self) -> Snapshot:
        """Returns its present policy, under its own name."""
        return freeze(self.name, self.agent, self.standing.rating)

    def everyone(self) -> Sequence[Snapshot]:
        return self._pool.snapshots

    def opponents(self) -> Sequence[Snapshot]:
        """Returns those that it is to beat."""
        return self.everyone()

    def draw(self, generator: np.random.Generator) -> Snapshot:
        opponents = self.opponents()
        chances = self.standing.chances(opponents, *self._league.priority)
        return opponents[generator.choice(len(opponents), p=chances)]

    def is_ready(self, rounds: int) -> bool:
        """Whether it is to be frozen, after this many rounds of the league."""
        rates = [self.standing.win_rates.get(x.name, 0.5) for x in self.opponents()]
        return min(rates) >= TARGET_WIN_RATE or rounds - self.standing.frozen_at >= MOST_ROUNDS

    def reset(self) -> None:
        """Goes back to its first weights, so as to find another weakness."""
        for variable, value in self._start:
            variable.assign(value)
        self._pool.standings[self.name] = Standing(frozen_at=self.standing.frozen_at)


class MainAgent(Member):
    """Plays itself, and the pool by priority. It is frozen in every round, and never reset."""

    reset_chance = 0.0

    def draw(self, generator: np.random.Generator) -> Snapshot:
        return self.as_it_is() if generator.random() < SELF_PLAY_SHARE else super().draw(generator)

    def is_ready(self, rounds: int) -> bool:
        return True


class MainExploiter(Member):
    """Plays the main agents as they are now, and is reset whenever it is frozen."""

    reset_chance = 1.0

    def opponents(self) -> Sequence[Snapshot]:
        return [x.as_it_is() for x in self._league.members if isinstance(x, MainAgent)]

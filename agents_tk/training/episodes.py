"""Returns and lengths of the episodes played in training."""

import collections
import math

from agents_tk.collectors.totals import Totals
from agents_tk.core.types import Logs

RECENT_EPISODES = 100


class RecentEpisodes:
    """Averages the fewest latest executions that hold `RECENT_EPISODES` episodes."""

    def __init__(self) -> None:
        self.totals: collections.deque[Totals] = collections.deque()

    def add(self, totals: Totals) -> None:
        """Takes in the episodes of one execution."""
        if totals.episodes:
            self.totals.append(totals)
            count = sum(earlier.episodes for earlier in self.totals)
            while count - self.totals[0].episodes >= RECENT_EPISODES:
                count -= self.totals.popleft().episodes

    def logs(self) -> Logs:
        """Before the first episode ends, the return is -inf: a NaN would break Keras's monitors."""
        if not self.totals:
            return {"episode_return": -math.inf, "episode_length": 0.0}
        episodes, returns, lengths = map(sum, zip(*self.totals, strict=True))
        return {"episode_return": returns / episodes, "episode_length": lengths / episodes}

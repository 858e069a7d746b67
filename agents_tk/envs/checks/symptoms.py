"""Reading likely mistakes from what random play has shown."""

from collections.abc import Iterator

import numpy as np

from agents_tk.core.specs import EnvSpec
from agents_tk.envs.checks.play import Tally
from exporters.formats.specs import named_leaves

# With fewer steps or episodes than this, a value may well be constant by chance.
_FEWEST_STEPS, _FEWEST_EPISODES = 100, 12
_MOST_LISTED = 8


def likely_mistakes(tally: Tally, spec: EnvSpec, time_limit: int | None) -> Iterator[str]:
    """Yields a warning for each."""
    if (steps := len(tally.rewards)) < _FEWEST_STEPS:
        return
    if not (tally.lengths or time_limit):
        yield (
            f"No episode has ended in {steps // tally.num_envs:,} steps of each env, so no return "
            "can be logged. If the task has no end, truncate it with a `TimeLimit` wrapper."
        )
    if not _has_missed_a_goal(tally):
        yield from _of_rewards(tally)
    yield from _of_observations(tally, spec)
    yield from _of_starts(tally)
    if spec.action_mask and not tally.ever_legal.all():
        yield (
            f"The mask's entries {_listed(~tally.ever_legal)} were never True in {steps:,} steps. "
            "Unless those choices open up only late, look at how the mask is made."
        )


def remarks(tally: Tally, spec: EnvSpec) -> Iterator[str]:
    """Yields a note for whatever is as likely to be meant."""
    lengths = tally.lengths
    if len(tally.rewards) >= _FEWEST_STEPS and _has_missed_a_goal(tally):
        yield from _of_rewards(tally)
    if len(lengths) >= _FEWEST_EPISODES and _always_terminates_alike(tally) and lengths[0] > 1:
        yield (
            f"Every episode has terminated after exactly {lengths[0]:,.0f} steps. If that is a "
            "time limit which the observation does not show, report it as `truncated`."
        )
    if len(tally.legal) >= _FEWEST_STEPS and min(tally.legal) == spec.action_mask.shape[0]:
        yield "The mask has never ruled out a choice."


def _of_rewards(tally: Tally) -> Iterator[str]:
    reward = tally.rewards[0]
    # A constant reward teaches through the length of an episode, as in CartPole.
    if min(tally.rewards) < max(tally.rewards) or (reward and len(set(tally.lengths)) > 1):
        return
    found = f"The reward was {reward:g} in all {len(tally.rewards):,} steps"
    found += ", and no episode ended sooner than another" if reward else ""
    yield (
        f"{found}, so random play has nothing to learn from. Look at how it is computed. If it is "
        "only sparse, shape it, or set `intrinsic_reward`."
    )


def _of_observations(tally: Tally, spec: EnvSpec) -> Iterator[str]:
    leaves = named_leaves(spec.observation, "observation")
    constant = [low == high for low, high in zip(tally.low, tally.high, strict=True)]
    if set(tally.lengths) == {1} and all(x.all() for x in constant):
        return  # A bandit has nothing to show.
    for (name, leaf), is_constant, is_binary in zip(leaves, constant, tally.is_binary, strict=True):
        found = is_constant & (leaf.minimum != leaf.maximum)
        # It is usual for some pixels, cells and flags to stay as they are.
        is_measured = leaf.dtype.kind == "f" and len(leaf.shape) < 3 and not is_binary
        if found.any() and (is_constant.all() or is_measured):
            part = "" if is_constant.all() else f" at {_listed(found)}"
            yield (
                f"`{name}` never changed{part} in {len(tally.rewards):,} steps. Unless it changes "
                "only later in the task, look at how it is filled in, or leave it out."
            )


def _of_starts(tally: Tally) -> Iterator[str]:
    later = [start for starts in tally.starts for start in starts[1:]]
    if len(later) < _FEWEST_EPISODES:
        return
    seeded = {starts[0] for starts in tally.starts if starts}
    repeats = all(len(set(starts[1:])) <= 1 for starts in tally.starts)
    if repeats and len(seeded) > 1 and min(map(len, tally.starts)) > _FEWEST_EPISODES:
        yield (
            "The start depends on the seed, yet every later episode of an env has started alike. "
            "When `reset` is given `seed=None`, go on with the generator, and do not seed it again."
        )
    if tally.seamless == len(later) and not repeats:
        yield (
            "Each episode's last observation was the first of the next. Return the true last one "
            "from `step`, in an array that `reset` does not write into."
        )


def _has_missed_a_goal(tally: Tally) -> bool:
    """Many sound tasks charge for each step until a goal, which random play does not reach."""
    return max(tally.rewards) < 0 and not tally.terminated


def _always_terminates_alike(tally: Tally) -> bool:
    return tally.terminated == len(tally.lengths) and len(set(tally.lengths)) == 1


def _listed(flags: np.ndarray) -> str:
    places = [str(x[0] if len(x) == 1 else tuple(x)) for x in np.argwhere(flags).tolist()]
    more = f" and {len(places) - _MOST_LISTED} more" if len(places) > _MOST_LISTED else ""
    return f"[{', '.join(places[:_MOST_LISTED])}]{more}"

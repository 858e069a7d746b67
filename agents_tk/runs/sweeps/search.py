"""Optuna's part: choosing the next trial's settings, and judging a running one.

Each question gets a new study, made from the sweep's record. So that record is all the state there
is, and a sweep that was killed goes on as if it had not been.
"""

import contextlib
import random
from typing import Any

import numpy as np

from agents_tk.runs.sweeps.ranges import Choices, Range
from agents_tk.runs.sweeps.space import Space
from agents_tk.runs.sweeps.state import COMPLETE, FAILED, PRUNED, UNFINISHED, Sweep, Trial
from exporters.extras import needing_extra

with needing_extra("sweep", "A sweep"):
    import optuna
    from optuna.distributions import (
        BaseDistribution,
        CategoricalDistribution,
        FloatDistribution,
        IntDistribution,
    )
    from optuna.trial import TrialState, create_trial

optuna.logging.set_verbosity(optuna.logging.WARNING)

# Pruning waits for this many complete trials, and for this share of a trial's steps.
STARTUP_TRIALS, WARMUP_SHARE = 3, 1 / 3
_TPE_DRAWS, _RANDOM_DRAWS = 10, 2000
# TPE ignores a failed trial, and so would try its like again. It ranks one that was pruned with no
# score last.
_STATES = {
    COMPLETE: TrialState.COMPLETE,
    PRUNED: TrialState.PRUNED,
    FAILED: TrialState.PRUNED,
    UNFINISHED: TrialState.RUNNING,
}


def propose(sweep: Sweep) -> dict[str, Any] | None:
    """Returns values that go together and have not been tried, or None if it finds none."""
    space = sweep.space
    if not sweep.trials:
        return space.swept(space.base)
    seed = random.Random(f"{space.base.run.seed} {len(sweep.trials)}").getrandbits(32)
    # By name, so that the order of the file's lines does not matter.
    distributions = {name: _distribution(space.ranges[name]) for name in sorted(space.ranges)}
    study = _study(space, sampler=optuna.samplers.TPESampler(seed=seed, constant_liar=True))
    for trial in sweep.trials:
        with contextlib.suppress(ValueError):  # The base settings may lie outside the ranges.
            study.add_trial(_as_optunas(space, trial, distributions))
    tried = [trial.params for trial in sweep.trials]
    for draw in range(_TPE_DRAWS + _RANDOM_DRAWS):
        if draw == _TPE_DRAWS:
            study = _study(space, sampler=optuna.samplers.RandomSampler(seed))
        drawn = study.ask(distributions)
        params = {
            name: x.values[value] if isinstance(x, Choices) else x.rounded(value)
            for name, x in space.ranges.items()
            for value in [drawn.params[name]]
        }
        if params not in tried and not space.objection(params):
            return params
        study.tell(drawn, state=TrialState.FAIL)
    return None


def should_prune(sweep: Sweep, params: dict[str, Any], curve: list[tuple[int, float]]) -> bool:
    """Whether a trial's best score so far is worse than the median of the complete trials here."""
    now, end = curve[-1][0], params.get("steps", sweep.space.base.run.steps)
    if not WARMUP_SHARE * end <= now < end:
        return False
    pruner = optuna.pruners.MedianPruner(STARTUP_TRIALS, n_min_trials=STARTUP_TRIALS)
    study = _study(sweep.space, pruner=pruner, sampler=optuna.samplers.RandomSampler())
    for other in sweep.trials:
        if other.state == COMPLETE:
            # Trials whose rollouts differ in size do not log at the same steps.
            points = np.array(other.curve)
            here = float(np.interp(now, points[:, 0], points[:, 1], left=np.nan))
            scores = {} if np.isnan(here) else {now: here}
            study.add_trial(create_trial(value=other.score, intermediate_values=scores))
    trial = study.ask()
    for steps, score in dict(curve).items():
        trial.report(score, steps)
    return trial.should_prune()


def _study(space: Space, **parts: Any) -> optuna.Study:
    return optuna.create_study(direction="maximize" if space.sign > 0 else "minimize", **parts)


def _distribution(entry: Range | Choices) -> BaseDistribution:
    if isinstance(entry, Choices):
        # Their places, since Optuna's choices cannot be lists or tables.
        return CategoricalDistribution(range(len(entry.values)))
    if isinstance(entry.low, int):
        return IntDistribution(entry.low, int(entry.high), entry.log, int(entry.step or 1))
    return FloatDistribution(entry.low, entry.high, entry.log, entry.step)


def _as_optunas(
    space: Space, trial: Trial, distributions: dict[str, BaseDistribution]
) -> optuna.trial.FrozenTrial:
    params = {
        name: x.values.index(trial.params[name]) if isinstance(x, Choices) else trial.params[name]
        for name, x in space.ranges.items()
    }
    return create_trial(
        state=_STATES[trial.state],
        value=trial.score if trial.state == COMPLETE else None,
        params=params,
        distributions=distributions,
        intermediate_values=dict(trial.curve) if trial.state == PRUNED else {},
    )

"""What a sweep accepts as ranges, what it tries, and what it prunes."""

import csv
import json
import math
import re
import shutil
import statistics
import tomllib

import pytest

from agents_tk.cli.sweep import _settle
from agents_tk.runs.config_file import SWEEP
from agents_tk.runs.recipe import Recipe, read_settings
from agents_tk.runs.sweeps import results, search
from agents_tk.runs.sweeps.space import Space
from agents_tk.runs.sweeps.state import COMPLETE, FAILED, PRUNED, Sweep, SweepFolder, Trial
from tests.helpers import DATA

RATE = "learning_rate = { low = 1e-6, high = 1, log = true }"


def space(table, **values):
    return Space.resolve({"env": "a", "seed": 0, SWEEP: tomllib.loads(table)} | values)


def searched(space, count, score=lambda params: 0.0):
    """A score of None is a failure."""
    sweep = Sweep(space, count, True)
    while len(sweep.trials) < count and (params := search.propose(sweep)):
        value = score(params)
        end = (FAILED, []) if value is None else (COMPLETE, [(1, value)])
        sweep.trials.append(Trial(len(sweep.trials), params, *end))
    return [trial.params for trial in sweep.trials]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "needs a settings file with a [sweep] table"),
        ("lerning_rate = [1]", "no setting `lerning_rate`. Did you mean `learning_rate`?"),
        ("discount = {low = 0.9, high = 0.5}", "`discount` has low = 0.9 above high = 0.5"),
        ("discount = {low = 0, high = 1, log = true}", "`discount` has log = true, which needs"),
        ("discount = {low = 0.5, high = 2}", "`discount.high` must be a number, at least 0 and"),
        ("discount = {low = nan, high = 1}", "`discount.low` must be a number"),
        ("discount = {low = 0, high = 1, log = 'y'}", "`discount.log` must be True or False"),
        ("discount = {low = 0.5}", "`discount` needs a `high`"),
        ("discount = {low = 0, LOW = 0.5, high = 1}", "`discount` has a key twice"),
        ("discount = {min = 0, high = 1}", "unknown key `min`. Did you mean `low`?"),
        ("discount = {low = 0, high = 1, step = 0.3}", "does not lead from 0.0 to 1.0"),
        ("discount = {low = 0.5, high = 1, step = 0.5, log = true}", "both `log` and `step`"),
        ("discount = []", "`discount` has an empty list"),
        ("discount = [0.5, 2]", "Received: discount=2"),
        ("discount = [0.5, '0.5']", "the choice 0.5 twice"),
        ("discount = 0.5", "A fixed value goes above [sweep]"),
        ("discount = [1]\nDiscount = [0]", "`discount` is there twice"),
        ("update_epochs = {low = 1.5, high = 4}", "`update_epochs.low` must be a whole number"),
        ("target_kl = {low = 'none', high = 4}", "`target_kl.low` must be a number"),
        ("activation = {low = 1, high = 4}", "takes a list of choices and not a range"),
        ("hidden_units = [64, 128]", "Each choice of `hidden_units` is a list itself"),
        ("n_step = [1, 3]", "`n_step` is not a setting of ppo"),
        ("seed = [1, 3]", "`seed` must be the same for all trials"),
        ("trials = 3", "Give --trials on the command line"),
    ],
)
def test_a_bad_range_is_named(table, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        space(table)


def test_values_that_clash_are_drawn_again_unless_they_always_do():
    with pytest.raises(ValueError, match=r"`warmup_steps` cannot be 5000.*`replay_capacity`"):
        space("warmup_steps = [10, 5000]", agent="dqn", replay_capacity=2000)
    with pytest.raises(ValueError, match="`warmup_steps` cannot be 5000"):
        space("warmup_steps = [5000]\nreplay_capacity = [4000]", agent="dqn")
    table = "warmup_steps = [10, 5000]\nreplay_capacity = [100, 9000]"
    tried = searched(space(table, agent="dqn", replay_capacity=2000), 9)[1:]
    assert sorted(tuple(x.values()) for x in tried) == [(10, 100), (10, 9000), (5000, 9000)]


def test_a_grid_is_tried_once_and_the_base_is_first():
    table = "hidden_units = [[], '64,64']\nprivileged = [true, false]\ntarget_kl = ['none', 1, 2]"
    tried = [tuple(params.values()) for params in searched(space(table), 50)]
    assert tried[0] == ((64, 64), False, None)
    assert len(tried) == len(set(tried)) == 12


def test_draws_keep_to_their_ranges_and_follow_from_the_seed():
    lines = [
        RATE,
        "discount = { low = 0.9991, high = 0.9999 }",
        "gae_lambda = { low = 0.1, high = 0.7, step = 0.2 }",
        "steps = { low = 1e3, high = 4e3, step = 1e3 }",
        "target_kl = { low = 1, high = 2 }",
    ]
    tried = searched(space("\n".join(lines)), 14)
    assert tried == searched(space("\n".join(reversed(lines))), 14)
    assert tried[1] != searched(space("\n".join(lines), seed=1), 2)[1]
    columns = {name: {params[name] for params in tried[1:]} for name in tried[0]}
    assert columns["gae_lambda"] <= {0.1, 0.3, 0.5, 0.7}
    assert {repr(x) for x in columns["steps"]} <= {"1000", "2000", "3000", "4000"}
    assert len(columns["discount"]) > 8
    assert all(0.9991 <= x <= 0.9999 and len(repr(x)) < 10 for x in columns["discount"])
    assert min(columns["learning_rate"]) < 1e-2
    assert not all(x.is_integer() for x in columns["target_kl"])


@pytest.mark.parametrize(("mode", "sign"), [("max", -1), ("min", 1), ("max", None)])
def test_the_search_nears_the_best_and_shuns_failures(mode, sign):
    def distance(params):
        return abs(math.log10(params["learning_rate"]) + 5)

    def score(params):
        return sign * distance(params) if sign else 0.0 if distance(params) < 1.5 else None

    late = [
        distance(params)
        for seed in range(3)
        for params in searched(space(RATE, seed=seed, monitor_mode=mode), 25, score)[15:]
    ]
    assert statistics.median(late) < 1.2  # Random draws would give 2.


@pytest.mark.parametrize("sign", [1, -1])
def test_pruning_compares_trials_at_the_same_env_step(sign):
    sweep = Sweep(space(RATE, steps=90, monitor_mode="max" if sign > 0 else "min"), 9, True)

    def prunes(*curve):
        return search.should_prune(sweep, {}, [(steps, sign * x) for steps, x in curve])

    for size in (10, 15, 30):
        assert not prunes((50, 0.0))
        curve = [(steps, sign * steps) for steps in range(size, 91, size)]
        sweep.trials.append(Trial(size, {}, COMPLETE, curve))
    assert prunes((50, 49.0))
    assert not prunes((50, 51.0))
    assert not prunes((40, 51.0), (50, 0.0))
    assert not prunes((29, 0.0))
    assert not prunes((90, 0.0))


def test_trials_are_scored_by_validation_unless_the_monitor_is_of_training():
    def scoring(**values):
        return (found := space(RATE, **values)).monitor, found.base.run.validation_episodes

    assert scoring() == scoring(validation_episodes=0, monitor="none") == ("val_episode_return", 20)
    assert scoring(env="tictactoe") == ("val_episode_return", 200)
    assert scoring(monitor="val_info/a", info_keys={"a": "sum"}) == ("val_info/a", 20)
    assert scoring(monitor="episode_return") == ("episode_return", None)


def test_the_table_ranks_trials_and_holds_no_formula(tmp_path):
    ends = [
        (FAILED, [], "=HYPERLINK(1)\x1b[2J\n@a"),
        (PRUNED, [(1, 9.0)]),
        (COMPLETE, [(1, -9.0), (2, -2.0)]),
        (COMPLETE, [(1, -3.0), (2, -2.0)]),
        (COMPLETE, [(1, 9.0), (2, -3.0)]),
    ]
    trials = [Trial(i, {"initial_log_std": -i - 0.5}, *end) for i, end in enumerate(ends)]
    sweep = Sweep(space("initial_log_std = [0]", monitor="+a"), 5, True, trials)
    results.write(folder := SweepFolder(tmp_path), sweep)
    head, *rows = csv.reader(folder.results.read_text().splitlines())
    assert head == ["trial", "state", "'+a", "env_steps", "initial_log_std", "error"]
    assert [row[0] for row in rows] == list("32410")
    assert rows[0] == ["3", "complete", "-2.0", "2", "-3.5", ""]
    assert rows[-1][-1] == "'=HYPERLINK(1) [2J @a"
    assert Recipe.resolve(read_settings(folder.best, {})).settings.initial_log_std == -3.5


def test_a_stored_sweep_opens_and_a_damaged_or_newer_one_is_named(tmp_path):
    shutil.copyfile(DATA / "sweep-1" / "sweep.json", tmp_path / "sweep.json")
    sweep = (folder := SweepFolder(tmp_path)).load()
    assert [trial.state for trial in sweep.trials] == [COMPLETE, PRUNED, FAILED, "unfinished"]
    assert sweep.best().params == {"learning_rate": 1e-3, "hidden_units": (64, 64)}
    assert (sweep.best().score, sweep.count, sweep.space.base.env) == (2.0, 5, "GridWorld-v0")
    # Its own file would now mean other defaults.
    file = {"env": "GridWorld-v0", "steps": 16, "sweep": sweep.space.values()["sweep"]}
    assert _settle(folder, file, {}).space.base.settings.discount == 0.99
    record = json.loads(folder.record.read_text())
    first = record["trials"][0]
    faults = [{"curve": []}, {"state": "won"}, {"params": {}}, {"curve": [[1, math.nan]]}]
    for change in [{"settings": 1}, {"count": 0}, *({"trials": [first | x]} for x in faults)]:
        folder.record.write_text(json.dumps(record | change))
        with pytest.raises(ValueError, match=r"sweep\.json' is damaged"):
            folder.load()
    folder.record.write_text(json.dumps(record | {"format_version": 3}))
    with pytest.raises(ValueError, match="has sweep format 3"):
        folder.load()

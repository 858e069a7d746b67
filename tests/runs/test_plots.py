import pytest

from agents_tk.runs import plots
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.recipe import Recipe


def make_run(folder, rows, **settings):
    run = RunFolder(folder)
    run.save_recipe(Recipe.resolve({"env": "$Toy_v0$", **settings}))
    run.log.write_text(f"env_steps,episode_return\n{rows}")


def test_seeds_join_in_a_band_and_other_settings_get_a_line_of_their_own(tmp_path):
    make_run(tmp_path / "a", "5,-inf\n10,0\n30,4\n50,9\n6", seed=0)
    make_run(tmp_path / "b", "10,2\n \n20,6\n30,8\n", seed=1)
    make_run(tmp_path / "c", "10,1\n", discount=0.5)
    make_run(tmp_path / "d", "")
    runs = plots.find_runs([tmp_path, tmp_path / "a"])
    with pytest.warns(UserWarning, match="d' has logged no"):
        both, alone = lines = plots.curves(runs, "episode_return")
    assert (both.steps.tolist(), both.runs.tolist()) == ([10, 20, 30], [[0, 2, 4], [2, 6, 8]])
    assert both.label == "PPO on $Toy_v0$, discount=0.995 (mean and range of 2 runs)"
    plots.draw({"episode_return": lines}, tmp_path / "curves.svg")
    assert alone.label in (tmp_path / "curves.svg").read_text()
    with pytest.raises(ValueError, match="Did you mean `episode_return`"):
        plots.curves(runs, "episode_returns")


def test_a_run_that_is_still_in_its_warm_up_costs_no_other_its_loss(tmp_path):
    for name in "ab":
        make_run(tmp_path / name, "10,1\n")
    (tmp_path / "b/log.csv").write_text("env_steps,loss\n10,\n20,3\n")
    with pytest.warns(UserWarning, match="a' has logged no `loss`"):
        (curve,) = plots.curves(plots.find_runs([tmp_path]), "loss")
    assert (curve.steps.tolist(), curve.runs.tolist()) == ([20], [[3]])


def test_a_gap_among_the_numbered_runs_stays_a_gap(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a-ppo-1", "a-ppo-3", "a-ppo-old"):
        (tmp_path / "runs" / name).mkdir(parents=True)
    names = [RunFolder.numbered("a", "ppo", latest).root.name for latest in (True, False)]
    assert names == ["a-ppo-3", "a-ppo-4"]

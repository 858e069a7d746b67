import pytest

from agents_tk.runs import config_file
from agents_tk.runs.recipe import KEYS, Recipe
from agents_tk.runs.training import make_agent

PLAIN = 'env = "CartPole-v1"\nseed = 1\nsteps = 1000000\nhidden_units = [8]\nrecurrent = "gru"\n'
SCHEDULED = """
env = "CartPole-v1"
[learning_rate]
kind = "WarmUp"
steps = 1e2
schedule = { kind = "CosineDecay", initial_learning_rate = 0.5, decay_steps = 100 }
"""


@pytest.fixture
def recipe(tmp_path):
    def read(content):
        path = tmp_path / "run.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Recipe.resolve(config_file.read(path, KEYS))

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        f"\ufeff# Zoë's run\n{PLAIN}".replace("\n", "\r\n").encode("utf-16-le"),
        f"\ufeff{PLAIN}".encode("utf-16-be"),
        PLAIN.replace("1000000", "1e6").replace("[8]", "8").replace("gru", "GRU"),
        PLAIN.replace("1000000", '"1_000_000"').replace("hidden_units", "hidden-units"),
        'format_version = "1"\n[run]\n' + PLAIN.replace("hidden_units", "[agent]\nhidden_units"),
    ],
    ids=range(6),
)
def test_files_as_people_save_them(recipe, content):
    expected = recipe(PLAIN)
    assert (expected.run.steps, expected.settings.hidden_units) == (10**6, (8,))
    assert recipe(content) == expected


def test_a_file_in_a_code_page_is_refused_with_the_way_out(recipe):
    with pytest.raises(ValueError, match=r"run\.toml' is not UTF-8 or UTF-16 text\. Save it as"):
        recipe(f"# Zoë's run\n{PLAIN}".encode("cp1252"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lerning_rate = 1", "unknown key `lerning_rate`. Did you mean `learning_rate`?"),
        ("epochs = 1.5", "`epochs` must be a whole number"),
        ("epochs = true", "`epochs` must be a whole number"),
        ("agent = ppo", "not valid TOML.*line 6.*`agent = ppo`"),
        ("gamma = 1", "Did you mean `discount`?"),
        ("resume = true", "Give --resume on the command line"),
        ("clip_rang = { start = 1 }", "Did you mean `clip_range`?"),
        ('agent = "ppo"\n[dqn]\ndiscount = 1', r"is for ppo, and has a \[dqn\] heading"),
        (
            'discount = { kind = "CosineDecay", initial_learning_rate = "a", decay_steps = 1 }',
            "schedule of `discount`",
        ),
        ('agent = "dqnn"', "Did you mean `dqn`?"),
        ("dueling = true", "not a setting of ppo"),
        ("hidden-units = [4]", "sets `hidden_units` twice"),
        ("clip_range = { start = 1 }", "needs a `kind`"),
        ('clip_range = { kind = "Liner" }', "Did you mean `Linear`?"),
        ('clip_range = { kind = "linear", stat = 1 }', "Did you mean `start`?"),
        ("format_version = 3", "format 3.*Upgrade"),
        pytest.param("a = " + "[" * 5000, "nested more than 16 deep", id="deep"),
        pytest.param("#" * 2**20, "over 1 MiB", id="large"),
    ],
)
def test_mistakes_are_named(recipe, line, message):
    with pytest.raises(ValueError, match=message):
        make_agent(recipe(PLAIN + line))


def test_schedules_nest_and_what_is_written_reads_back(recipe, tmp_path):
    first = recipe(SCHEDULED)
    assert float(make_agent(first).settings.learning_rate(150)) == pytest.approx(0.25)
    config_file.write(tmp_path / "written.toml", first.values())
    assert recipe((tmp_path / "written.toml").read_bytes()) == first


def test_a_heading_names_the_agent_and_whole_numbers_in_a_schedule_are_floats(recipe):
    table = '{ kind = "PolynomialDecay", initial_learning_rate = 1, decay_steps = 8, power = 2 }'
    agent = make_agent(recipe(f"{PLAIN}[dqn]\nepsilon = {table}"))
    agent.env_steps.assign(4)
    assert float(agent.coefficients["epsilon"]) == pytest.approx(0.25, abs=1e-3)


def test_a_resumed_run_may_change_its_limits_and_nothing_else(recipe):
    first = recipe(PLAIN)
    assert first.resumed({"steps": 5, "seed": None, "hidden_units": "8"}).run.steps == 5
    for name, value in [("agent", "dqn"), ("seed", 2), ("env", "Acrobot-v1")]:
        with pytest.raises(ValueError, match=f"This run has {name} = "):
            first.resumed({name: value})

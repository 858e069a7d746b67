import numpy as np
import pytest
from gymnasium import spaces

import agents_tk as atk
import exporters
from tests.helpers import stub_agent
from tests.toy_envs import Bandit, Cue

SEEN = spaces.Dict(
    a=spaces.Box(-1, 1, (3,)),
    b=spaces.Discrete(4),
    picture=spaces.Box(0, 255, (20, 20, 3), np.uint8),
    wide=spaces.Box(0, 1, (12,)),
)


@pytest.mark.slow
def test_importance_follows_what_a_rule_reads(tmp_path):
    def rule(seen):
        return [0.3 * seen["a"][0] + 0.1 * seen["a"][2]]

    found = atk.explain(rule, Bandit(SEEN, spaces.Box(-1, 1, (1,)), length=30), steps=400)
    first, second, *rest = found.importance.items()
    assert (first[0], second[0], {x for _, x in rest}, len(rest)) == ("a[0]", "a[2]", {0}, 15)
    # Both are uniform, so a shuffle moves the action by each one's coefficient.
    assert first[1] / second[1] == pytest.approx(3, rel=0.15)
    assert (len(found.episode.reward), found.values) == (30, None)
    found.plot(tmp_path / "a.png")
    assert (tmp_path / "a.png").stat().st_size > 10_000


def test_one_input_that_decides_all_has_an_importance_of_1():
    env = Bandit(spaces.Box(-1, 1, (2,)))
    found = atk.explain(lambda x: x[1] > 0, env, steps=50)
    assert found.importance == {"observation[1]": 1, "observation[0]": 0}
    assert str(atk.explain(lambda _: 0, env, steps=5)).startswith("No input has changed")
    with pytest.raises(ValueError, match="cannot answer"):
        atk.explain("random", env)


@pytest.mark.slow
def test_an_export_is_explained_as_its_agent_is_with_its_memory_and_values(tmp_path):
    agent = stub_agent(env := Cue(discrete=False), recurrent="gru")
    agent.fit(env, 32, verbose=0)
    export = exporters.load_policy(agent.export(tmp_path))
    ours, theirs = (atk.explain(policy, env, steps=60) for policy in (agent, export))
    assert ours.importance == pytest.approx(theirs.importance, abs=1e-3)
    assert ours.importance["(memory)"] > 0
    observation, state, values = env.reset(seed=0)[0], None, []
    for _ in theirs.values:
        action, state, info = agent.act_with_info(observation, state)
        observation, values = env.step(action)[0], [*values, info["value"]]
    np.testing.assert_allclose(theirs.values, values, atol=1e-4)

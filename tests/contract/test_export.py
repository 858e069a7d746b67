"""Nesting, memory, a mask or scaled actions, and observations near 1000: trained, then served."""

import functools

import numpy as np

import agents_tk as atk
import exporters
from agents_tk.envs.source import EnvSource
from exporters.specs import named_leaves
from tests.helpers import ROOT, python
from tests.toy_envs import Cue


def test_the_export_has_learned_and_a_bare_graph_session_gives_the_trainers_actions(kit, tmp_path):
    make = functools.partial(Cue, kit.discrete)
    options = {"sequence_length": 3, "burn_in": 2} if kit.replays else {}
    agent = kit.learner(make, xla=True, recurrent="gru", recurrent_units=16, **options)
    agent.fit(make, 5000, num_envs=4, verbose=0)
    folder, weights = agent.export(tmp_path), agent.get_weights()
    # Without memory the best mean return is 0.5.
    for policy in (agent, exporters.load_policy(folder)):
        assert atk.evaluate(policy, make, episodes=32)["episode_return"] > 0.85
    np.testing.assert_equal(agent.get_weights(), weights)

    envs = EnvSource(make).batch(32)
    step, state, shown, expected = envs.reset(0), None, [], []
    for _ in range(3):
        mask = step.action_mask if kit.discrete else None
        action, state = agent.act(step.observation, state, mask)
        inputs = named_leaves(step.observation, "observation")
        shown.append(dict(inputs + named_leaves(step.action_mask, "action_mask")))
        expected.append(dict(named_leaves(state, "state"), action=action))
        step = envs.step(action).following_step
    np.savez(tmp_path / "steps.npz", **{key: [row[key] for row in shown] for key in shown[0]})
    client = ROOT / "tests" / "exporters" / "session_client.py"
    python("-I", client, folder, "steps.npz", "answers.npz", cwd=tmp_path)
    answers = np.load(tmp_path / "answers.npz")
    assert set(expected[0]) == {"action", "state/hidden"}
    for key in expected[0]:
        np.testing.assert_allclose(answers[key], [row[key] for row in expected], atol=1e-5)
    assert all(make().action_space.contains(action) for action in answers["drawn/action"][-1])

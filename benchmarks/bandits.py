"""The bandits and the estimates: on digits, on the Open Bandit logs, and on the wheel.

Usage: python benchmarks/bandits.py [digits] [wheel] [--open-bandit BTS.csv RANDOM.csv]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from imitation import report
from peers import FOLDER, peer_python
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import agents_tk as atk
import exporters
from agents_tk.estimates.asking import Asked
from agents_tk.estimates.reward_model import RewardModel
from agents_tk.training.estimation import Estimator

CONTENDERS = Path(__file__).parent / "contenders"
METHODS = "doubly_robust", "importance_weighting"
TRAINING_ROWS, STEPS, HELD_OUT_ROWS = 50_000, 200_000, 20_000
SHORT_LOGS, SHORT_ROWS, WHEEL_SEEDS = 200, 2000, 5


def classifier(images, labels):
    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(images, labels)


def log_of(poor, images, labels, rows, generator):
    """Half of its guesses are the poor classifier's, and half are at random."""
    drawn = generator.integers(len(labels), size=rows)
    best = poor.predict(images)[drawn]
    guess = np.where(generator.random(rows) < 0.5, best, generator.integers(10, size=rows))
    table = {
        "image": list(images[drawn]),
        "guess": guess,
        "is_right": guess == labels[drawn],
        "chance": 0.05 + 0.5 * (guess == best),
    }
    names = {"action": "guess", "reward": "is_right", "propensity": "chance"}
    return atk.read_dataset(pd.DataFrame(table), observation="image", **names)


def of_peer(name, script, *arguments):
    command = [peer_python(name), CONTENDERS / script, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL).splitlines()[-1])


def beside_obp(title, policy, data, chances):
    """obp is given the rewards that our model predicts, and the policy's probabilities."""
    asked = Asked(None if policy == "random" else policy, data, True, 0)
    rows, predicted = (
        Estimator(data, [], None, 0).weighed(asked),
        RewardModel(data).predict(data.rows),
    )
    predicted += (rows.predicted - predicted[data.rows, data.steps.action])[:, None]
    arrays = {
        "reward": data.steps.reward,
        "action": data.steps.action,
        "pscore": data.steps.propensity,
        "action_dist": chances[:, :, None],
        "estimated_rewards_by_reg_model": predicted[:, :, None],
    }
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "inputs.npz"), **arrays)
        for method, theirs in of_peer("obp", "obp_peer.py", path).items():
            ours = atk.estimate(policy, data, method=method).value
            print(f"{title}, {method}: {ours!r} here and {theirs!r} in obp")


def digits():
    rows = {}
    for seed in range(3):
        generator = np.random.default_rng(seed)
        order = generator.permutation(len((found := load_digits()).target))
        training, test = (
            (found.data[x], found.target[x]) for x in np.split(order, [len(order) * 7 // 10])
        )
        poor = classifier(*(x[:30] for x in training))
        data, held_out = (
            log_of(poor, *x, generator)
            for x in ((*training, TRAINING_ROWS), (*test, HELD_OUT_ROWS))
        )
        rows.setdefault("the log's policy", []).append(100 * held_out.returns.mean())
        rows.setdefault("logistic regression", []).append(100 * classifier(*training).score(*test))
        for kind in (atk.LinearBandit, atk.NeuralBandit):
            (agent := kind(data, seed=seed)).fit(data, STEPS, verbose=0)
            with tempfile.TemporaryDirectory() as folder:
                policy = exporters.load_policy(agent.export(folder))
            truth = float(np.mean(policy.act(test[0])[0] == test[1]))
            rows.setdefault(kind.__name__, []).append(100 * truth)
            for method in METHODS:
                error = atk.estimate(policy, held_out, method=method).value / truth - 1
                rows.setdefault(f"{kind.__name__}, error of {method}", []).append(100 * error)
            if not seed:
                coverage(kind.__name__, policy, truth, poor, test)
        if not seed:
            chances = np.eye(10)[policy.act(held_out.steps.observation)[0]]
            beside_obp("Digits", policy, held_out, chances)
    for title, figures in rows.items():
        report(f"Digits, in %: {title}", figures)


def coverage(title, policy, truth, poor, test):
    logs = [
        log_of(poor, *test, SHORT_ROWS, np.random.default_rng(2000 + x)) for x in range(SHORT_LOGS)
    ]
    for method in METHODS:
        found = [atk.estimate(policy, log, method=method) for log in logs]
        covered, width = (
            sum(x.low <= truth <= x.high for x in found),
            np.median([x.high - x.low for x in found]),
        )
        print(f"{title}, {method}: {covered} of {SHORT_LOGS} cover it. Median width: {width:.3f}")


def open_bandit(*paths):
    names = {"action": "item_id", "reward": "click", "propensity": "propensity_score"}
    bts, uniform = (
        atk.read_dataset(
            x, observation=["user_feature_*", "position"], categorical="position", **names
        )
        for x in paths
    )
    print(f"The uniform policy's own log has a click rate of {uniform.returns.mean():.4f}.")
    for method in METHODS:
        print(atk.estimate("random", bts, method=method))
    count = int(bts.spec.action.maximum) + 1
    beside_obp("Open Bandit", "random", bts, np.full((len(bts), count), 1 / count))


def wheel():
    sys.path.append(str(FOLDER / "tf-agents-envs"))
    from contenders.wheel import STEPS, Wheel

    for kind, settings in (
        (atk.LinearBandit, {}),
        (atk.LinearBandit, {"method": "ucb"}),
        (atk.NeuralBandit, {}),
    ):
        regrets = []
        for seed in range(WHEEL_SEEDS):
            task = Wheel(seed)
            kind(task.env, seed=seed, **settings).fit(task.env, STEPS, verbose=0)
            assert task.steps == STEPS
            regrets.append(task.regret)
        report(f"Wheel: {kind.__name__} {settings or ''}", regrets, 0)
    # Its default, and that of its own example for this task.
    for alpha in (1, 10):
        report(
            f"Wheel: TF-Agents' LinUCB, alpha {alpha}",
            of_peer("tf-agents", "wheel.py", alpha, WHEEL_SEEDS),
            0,
        )


def main():
    parts = {part.__name__: part for part in (digits, wheel)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument(
        "--open-bandit", nargs=2, help="the two logs of one campaign, from st-tech/zr-obp"
    )
    arguments = parser.parse_args()
    if arguments.open_bandit:
        open_bandit(*arguments.open_bandit)
    for name in arguments.parts or (() if arguments.open_bandit else parts):
        parts[name]()


if __name__ == "__main__":
    main()

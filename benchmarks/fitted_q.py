"""Fitted Q's estimates beside the true returns, for good and bad policies on logs of mixed quality.

Usage: python benchmarks/fitted_q.py FOLDER [logs] [policies] [estimates] [--envs ENV ...]

The logs and the policies are kept in FOLDER, so that each part can run by itself.
"""

import json
from pathlib import Path

from offline import logs, main, recordings, stages

import agents_tk as atk

ENVS = "Blackjack-v1", "Taxi-v4", "Acrobot-v1"
STEPS, EPISODES = 50_000, 100


def policies(folder, envs):
    """PPO at each stage of its run, IQL with two weights on its advantages, and chance."""
    for env in envs:
        data, exports = atk.read_dataset(recordings(folder, env)).split()[0], stages(folder, env)
        for weight in (1, 10):
            agent = atk.IQL(env, seed=0, advantage_weight=weight, hidden_units=(64, 64))
            agent.fit(data, max(STEPS, len(data)), verbose=0)
            exports.append(folder / f"{env}-iql-{weight}")
            agent.export(exports[-1])
        truths = {
            str(policy): atk.evaluate(policy, env, episodes=EPISODES, seed=1000)["episode_return"]
            for policy in [*exports, "random"]
        }
        (folder / f"{env}.json").write_text(json.dumps(truths))


def estimates(folder, envs):
    """From the fifth of the episodes that IQL has not seen."""
    for env in envs:
        held_out = atk.read_dataset(recordings(folder, env)).split()[1]
        for policy, truth in json.loads((folder / f"{env}.json").read_text()).items():
            found = atk.estimate(policy, held_out)
            verdict = "covers" if found.low <= truth <= found.high else "misses"
            figures = f"{truth:.2f} | {found.value:.2f} | {found.low:.2f} to {found.high:.2f}"
            verdict = verdict if found.can_tell else "cannot tell"
            print(f"| {env} | {Path(policy).name} | {figures} | {verdict} |", flush=True)


if __name__ == "__main__":
    main(__doc__, ENVS, logs, policies, estimates)

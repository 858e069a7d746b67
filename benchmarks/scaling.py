"""How time and memory grow with ten times the envs, the steps or the replay. Linux only.

Each size trains on the compiled CartPole in a process of its own. Run it on an idle machine.
"""

import concurrent.futures
import multiprocessing
import resource
import statistics
import time

TURNS = 5
# The agent, its settings, the number of envs, and the steps of a timed call.
CASES = {
    "PPO, 100 and 1,000 envs": lambda n: ("PPO", {"rollout_length": 32}, 100 * n, 12_800 * n),
    "PPO, rollouts of 128 and 1,280": lambda n: ("PPO", {"rollout_length": 128 * n}, 16, 8192 * n),
    "PPO, 20k and 200k steps": lambda n: ("PPO", {}, 16, 20_480 * n),
    "DQN, a full replay of 100k and 1M": lambda n: ("DQN", _replay(100_000 * n), 16, 16_384),
}


def _replay(capacity):
    sizes = {"replay_capacity": capacity, "warmup_steps": capacity}
    return {"hidden_units": (64, 64), "batch_size": 64, **sizes}


def measure(case, times):
    """Returns the seconds of a call, and the peak MB. The process keeps its agent between calls."""
    import agents_tk as atk

    name, settings, num_envs, steps = CASES[case](times)
    options = {"epochs": 1, "num_envs": num_envs, "verbose": 0}
    if not hasattr(measure, "agent"):
        measure.agent = getattr(atk, name)("CartPole-v1", seed=0, **settings)
        measure.agent.fit("CartPole-v1", settings.get("warmup_steps", 1), **options)
    started = time.perf_counter()
    measure.agent.fit("CartPole-v1", steps, **options)
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main():
    context = multiprocessing.get_context("spawn")
    print("| Work | Seconds | Ratio | Peak MB | Ratio |\n|---|---|---|---|---|")
    for case in CASES:
        small, large = (concurrent.futures.ProcessPoolExecutor(1, context) for _ in range(2))
        with small, large:
            turns = [
                small.submit(measure, case, 1).result() + large.submit(measure, case, 10).result()
                for _ in range(TURNS)
            ]
        quick, light, slow, heavy = map(statistics.median, zip(*turns, strict=True))
        times = f"{quick:.2f}, {slow:.2f} | {slow / quick:.1f}"
        print(
            f"| {case} | {times} | {light:,.0f}, {heavy:,.0f} | {heavy / light:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()

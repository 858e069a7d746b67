"""Simulations a second beside mctx, on Connect Four with the same network. Use an idle machine.

Both search with PUCT, and step the same rules. Each runs in a process of its own, in turn.
"""

import statistics
import subprocess
import sys
import time

import numpy as np
from peers import peer_python

SIZES = [(1, 64), (256, 32), (256, 256)]
TURNS, SECONDS = 5, 1.0
WEIGHTS = [np.random.default_rng(0).normal(0, 0.1, x).astype("f") for x in [(84, 64), (64, 8)]]


def ours(trees, simulations):
    import tensorflow as tf

    import agents_tk as atk

    def network(observation):
        planes = tf.reshape(tf.cast(observation["observation"], tf.float32), (-1, 84))
        outputs = tf.nn.relu(planes @ WEIGHTS[0]) @ WEIGHTS[1]
        return outputs[:, :7], tf.tanh(outputs[:, 7])

    game, seed = atk.envs.make("connect_four"), tf.constant([0, 0])
    search = atk.search.TreeSearch(game, simulations, network=network).compiled()
    start = game.reset(trees, seed)
    return lambda: search(*start, seed).visits.numpy()


def theirs(trees, simulations):
    import jax
    import jax.numpy as jnp
    import mctx

    lines = np.array(
        [
            np.isin(np.arange(42), [7 * (row + i * down) + column + i * right for i in range(4)])
            for row, column in np.ndindex(6, 7)
            for down, right in [(0, 1), (1, 0), (1, 1), (1, -1)]
            if row + 3 * down < 6 and 0 <= column + 3 * right < 7
        ],
        "f",
    ).T

    def network(board):
        planes = jnp.stack([board > 0, board < 0], 2).reshape(-1, 84).astype("f")
        outputs = jax.nn.relu(planes @ WEIGHTS[0]) @ WEIGHTS[1]
        return jnp.where(board[:, :7] == 0, outputs[:, :7], -1e30), jnp.tanh(outputs[:, 7])

    def step(_, key, action, board):
        is_held_up = jnp.pad(board[:, 7:] != 0, [(0, 0), (0, 7)], constant_values=True)
        board += (action[:, None] == np.arange(42) % 7) & is_held_up & (board == 0)
        has_won = (board @ lines).max(1) == 4
        discount = jnp.where(has_won | (board != 0).all(1), 0.0, -1.0)
        return mctx.RecurrentFnOutput(
            reward=has_won.astype("f"), discount=discount, **named(-board)
        ), -board

    def named(board):
        return dict(zip(("prior_logits", "value"), network(board), strict=True))

    @jax.jit
    def search(board, key):
        root = mctx.RootFnOutput(embedding=board, **named(board))
        return mctx.muzero_policy(
            (), key, root, step, simulations, dirichlet_fraction=0.0
        ).action_weights

    start = jnp.zeros((trees, 42)), jax.random.key(0)
    return lambda: np.asarray(search(*start))


def serve(name, trees, simulations):
    """Takes a turn for each line of input, after one to compile."""
    search = {"ours": ours, "theirs": theirs}[name](
        trees := int(trees), simulations := int(simulations)
    )
    search()
    for _ in sys.stdin:
        started, calls = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < SECONDS:
            search()
            calls += 1
        print(calls * trees * simulations / seconds, flush=True)


def main():
    print(f"| Trees | Simulations | agents-tk | mctx | Ratio |\n{'|---' * 5}|")
    pythons = {"ours": sys.executable, "theirs": peer_python("mctx")}
    for size in SIZES:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        pair = [
            subprocess.Popen([x, __file__, name, *map(str, size)], **pipes)
            for name, x in pythons.items()
        ]
        speeds = [[], []]
        for _ in range(TURNS + 1):
            for process, own in zip(pair, speeds, strict=True):
                print(file=process.stdin, flush=True)
                own.append(float(process.stdout.readline()))
        for process in pair:
            process.communicate()
        one, other = (statistics.median(x[1:]) for x in speeds)
        print(
            f"| {size[0]} | {size[1]} | {one:,.0f} | {other:,.0f} | {one / other:.2f} |", flush=True
        )


if __name__ == "__main__":
    serve(*sys.argv[1:]) if sys.argv[1:] else main()

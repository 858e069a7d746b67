"""What a listening `TrainingSession` that gets no command costs. Run it on an idle machine.

Timings swing by more than that cost, so it is also taken directly: as the share of training's time
that is spent outside the compiled program and the envs.
"""

import functools
import statistics
import tempfile
import time

import keras
from contenders.ours import make_agent
from works import WORKS, make_env

import agents_tk as atk

PAIRS, EXECUTIONS = 40, 8


class Clock(keras.callbacks.Callback):
    """Notes the seconds in all, and on the host, at the start of each execution."""

    def on_train_begin(self, logs=None):
        self.notes = []

    def on_train_batch_begin(self, batch, logs=None):
        self.notes.append((time.perf_counter(), self.model.timings()))


def turn(agent, env, work, steps, folder):
    clock, trainer = Clock(), atk.TrainingSession(agent, run_folder=folder) if folder else agent
    trainer.fit(env, steps, epochs=1, num_envs=work.num_envs, callbacks=[clock], verbose=0)
    (start, before), (end, after) = clock.notes[0], clock.notes[-1]
    outside = sum(after[kind] - before[kind] for kind in ("host", "paused"))
    return end - start, outside / (end - start)


def main():
    print(f"| Work | Speed with / without | Host share without | With |\n{'|---' * 4}|")
    for name, compiled, per_execution in [
        ("ppo", True, 16_384),
        ("dqn", True, 1024),
        ("ppo", False, 2048),
    ]:
        work = WORKS[name]
        env = work.env if compiled else functools.partial(make_env, work)
        run = functools.partial(turn, make_agent(work, 0), env, work, EXECUTIONS * per_execution)
        with tempfile.TemporaryDirectory() as folder:
            pairs = [(run(None), run(folder)) for _ in range(PAIRS + 1)][1:]
        ratio = statistics.median(plain[0] / watched[0] for plain, watched in pairs)
        shares = [statistics.median(x[1] for x in side) for side in zip(*pairs, strict=True)]
        kind = "compiled env" if compiled else "Python envs"
        print(f"| {name}, {kind} | {ratio:.3f} | {shares[0]:.2%} | {shares[1]:.2%} |", flush=True)


if __name__ == "__main__":
    main()

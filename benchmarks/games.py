"""How well agents learn games. `connect_four` needs `pip install open-spiel`.

Usage: python benchmarks/games.py [PART ...]
"""

import argparse
import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scores import agents_tk

import agents_tk as atk
import exporters

sys.path.append(str(Path(__file__).parents[1]))
from examples import league as cycle


def train(game, agent, seed, folder):
    """Returns the minutes that the command has taken."""
    started = time.perf_counter()
    agents_tk(
        "train", game, "--agent", agent, "--seed", seed, "--out", folder, "--quiet", threads=0
    )
    return (time.perf_counter() - started) / 60


def lost_lines(policy):
    """Walks the whole tree of tic-tac-toe. Returns the games that the policy loses, and all."""
    game = atk.envs.make("tictactoe")

    @functools.cache
    def walk(board, is_ours):
        state = np.float32([board])
        moves = np.flatnonzero(state[0] == 0)
        if is_ours:
            moves = policy.act({key: np.asarray(x) for key, x in game.observe(state).items()})[0]
        after, _, reward, is_over, _ = game.step(state.repeat(len(moves), 0), moves, None)
        return sum(
            np.array([has_won and not is_ours, 1], int) if over else walk(tuple(row), not is_ours)
            for row, has_won, over in zip(
                *map(np.asarray, (after, reward > 0, is_over)), strict=True
            )
        )

    return walk((0,) * 9, True) + walk((0,) * 9, False)


def tictactoe():
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            minutes = train("tictactoe", "alphazero", seed, folder)
            lost, lines = lost_lines(exporters.load_policy(Path(folder, "policy")))
        print(
            f"AlphaZero, seed {seed}: {minutes:.1f} minutes, loses {lost} of {lines} lines",
            flush=True,
        )


def self_play():
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            train("tictactoe", "ppo", seed, folder)
            print(
                f"PPO, seed {seed}:",
                agents_tk("evaluate", folder, "--episodes", 2000),
                end="",
                flush=True,
            )


def connect_four():
    with tempfile.TemporaryDirectory() as folder:
        minutes = train("connect_four", "alphazero", 0, folder)
        agents_tk("export", folder, "--simulations", 64)
        policy = exporters.load_policy(Path(folder, "policy"))
    print(f"{minutes:.1f} minutes; {against_open_spiel(policy)}")


def against_open_spiel(policy, games=200):
    import pyspiel

    game, results = pyspiel.load_game("connect_four"), []
    for number in range(games):
        evaluator = pyspiel.RandomRolloutEvaluator(1, number)
        # The defaults of OpenSpiel's own example: a UCT constant of 2, and solved states backed up.
        bot = pyspiel.MCTSBot(game, evaluator, 2.0, 200, 1000, True, number, False)
        state, seat = game.new_initial_state(), number % 2
        while not state.is_terminal():
            if state.current_player() != seat:
                state.apply_action(bot.step(state))
                continue
            cells = np.array([list(row) for row in str(state).split()])
            planes = np.stack([cells == "xo"[seat], cells == "ox"[seat]], axis=2)
            state.apply_action(int(policy.act({"observation": planes}, None, cells[0] == ".")[0]))
        results.append(state.returns()[seat])
    counts = [results.count(value) for value in (1, 0, -1)]
    return f"won, drawn, lost: {counts}; score {(np.mean(results) + 1) / 2:.1%}"


def league():
    game, rows = cycle.RockPaperScissors(), {"league's mixture": [], "latest-only self-play": []}
    for seed in range(5):
        (members := atk.League(game, cycle.make_agent, snapshot_steps=4096, seed=seed)).fit(
            100_000, verbose=0
        )
        agent, latest = (
            cycle.make_agent(seed),
            atk.callbacks.SelfPlay("latest", snapshot_steps=4096),
        )
        agent.fit(game, members.env_steps, callbacks=[latest], verbose=0)
        for row, strategy in zip(
            rows.values(), (cycle.mixed_chances(members), cycle.chances(agent)), strict=True
        ):
            row.append(float((cycle.PAYOFFS @ strategy).max()))
    for name, row in rows.items():
        print(f"| {name} | {statistics.mean(row):.3f} | {', '.join(f'{x:.3f}' for x in row)} |")


def main():
    parts = {part.__name__: part for part in (tictactoe, self_play, league, connect_four)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()

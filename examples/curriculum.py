"""Each specialist learns one wing of a maze. Their student finds its way from any."""

import statistics

import agents_tk as atk

MAZE = (
    "a..#####..b",
    "##.#...#.##",
    "...#.#.#...",
    ".###.#.###.",
    ".....#.....",
    "####.G.####",
    "c.#..#..#.#",
    "#...###...#",
)


def starting_at(mark):
    rows = [row.replace(mark, "S").translate(str.maketrans("abc", "...")) for row in MAZE]
    return atk.envs.TimeLimit(atk.envs.GridWorld(rows), 60)


def make_agent(seed):
    agent = atk.PPO(starting_at("a"), seed=seed, rollout_length=64, learning_rate=3e-3)
    agent.compile(jit_compile=False)  # These runs are too short to repay compiling.
    return agent


if __name__ == "__main__":
    variants = {mark: starting_at(mark) for mark in "abc"}
    curriculum = atk.Curriculum(variants, make_agent, folder="runs/maze")
    curriculum.fit(specialist_steps=15_000, distillation_steps=10_000, generalization_steps=10_000)
    scores = {name: statistics.mean(x.values()) for name, x in curriculum.evaluate().items()}
    print("On all wings:", ", ".join(f"{name} {score:.2f}" for name, score in scores.items()))
    print(f"The student: mean return {scores['student']:.2f}")

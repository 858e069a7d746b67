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


def make_agent(seed, learning_rate=3e-3):
    agent = atk.PPO(starting_at("a"), seed=seed, rollout_length=64, learning_rate=learning_rate)
    agent.compile(jit_compile=False)  # These runs are too short to repay compiling.
    return agent


def train(seed, folder=None):
    curriculum = atk.Curriculum(
        VARIANTS,
        make_agent,
        # Small steps, and a critic that has been taught too, keep it from forgetting.
        make_student=lambda seed: make_agent(seed, 3e-4),
        distillation={"value_coefficient": 0.5},
        seed=seed,
        folder=folder,
    )
    curriculum.fit(specialist_steps=15_000, distillation_steps=10_000, generalization_steps=10_000)
    return curriculum


VARIANTS = {mark: starting_at(mark) for mark in "abc"}

if __name__ == "__main__":
    table = train(0, "runs/maze").evaluate()
    scores = {name: statistics.mean(row.values()) for name, row in table.items()}
    print("On all wings:", ", ".join(f"{name} {score:.2f}" for name, score in scores.items()))
    print(f"The student: mean return {scores['student']:.2f}")

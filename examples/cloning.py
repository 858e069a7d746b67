"""Records an expert, clones it, and goes on with PPO."""

import tempfile

import agents_tk as atk

ENV = "CartPole-v1"

expert = atk.PPO(ENV, seed=0, learning_rate=atk.schedules.Linear(1e-3, 0, 50_000))
expert.fit(ENV, 50_000, verbose=0)

agent = atk.PPO(ENV, seed=0, learning_rate=3e-4, critic_warmup_steps=10_000)
with tempfile.TemporaryDirectory() as folder:
    expert.evaluate(ENV, episodes=20, record=f"{folder}/expert.npz")
    atk.imitate(agent, f"{folder}/expert.npz", epochs=10)
agent.fit(ENV, 20_000)
print(f"The clone: mean return {agent.evaluate(ENV)['episode_return']:.1f}")

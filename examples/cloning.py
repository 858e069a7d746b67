"""Records an expert, clones it, and goes on with PPO."""

import tempfile

import agents_tk as atk

ENV = "CartPole-v1"

expert = atk.PPO(ENV, seed=0)
expert.fit(ENV, 300_000, epochs=30, callbacks=[atk.callbacks.TargetReturn(475)], verbose=0)

agent = atk.PPO(ENV, seed=0)
agent.compile(jit_compile=False)  # Its run is too short to repay compiling.
with tempfile.TemporaryDirectory() as folder:
    print("The expert:", expert.evaluate(ENV, episodes=10, record=f"{folder}/expert.npz"))
    atk.imitate(agent, f"{folder}/expert.npz", epochs=10)
agent.fit(ENV, 20_000)
print(f"The clone: mean return {agent.evaluate(ENV)['episode_return']:.1f}")

"""AlphaZero learns tic-tac-toe, and is exported with and without its search."""

import agents_tk as atk
import exporters

agent = atk.AlphaZero("tictactoe", seed=0, simulations=16)
agent.fit("tictactoe", 60_000, num_envs=128, validation_env="tictactoe", validation_episodes=200)
network = exporters.load_policy(agent.export("models/network"))
searcher = exporters.load_policy(agent.export("models/searcher", simulations=64))

print(
    "The search against the network:", atk.evaluate(searcher, atk.envs.Versus("tictactoe", network))
)
score = atk.evaluate(network, "tictactoe", episodes=500)["episode_return"]
print(f"The network against a random player: mean return {score:.2f}")

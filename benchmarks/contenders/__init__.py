"""One module a toolkit. Those of `speed.py` have `start(work, seed, ...)`, with two results.

`train(steps)` goes on training for a whole number of iterations, and returns when it is done.
`act(observations)` gives the greedy actions for a NumPy batch of CartPole's observations.
"""

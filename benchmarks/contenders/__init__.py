"""One module a toolkit. Each has `start(work, seed, ...)`, which returns two functions.

`train(steps)` goes on training for a whole number of iterations, and returns when it is done.
`act(observations)` gives the greedy actions for a NumPy batch of CartPole's observations.
"""

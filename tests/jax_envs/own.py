"""A small JAX env with a little of everything, and the means to play one beside its original."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from gymnasium import spaces

import agents_tk as atk
from agents_tk.envs.jax_envs.bridge import keys_for

TURN = np.float32([[0.6, -0.8], [0.8, 0.6]])


class Seen(NamedTuple):
    place: jax.Array
    parts: list


def reset(key):
    place = jax.random.randint(key, (), -1, 2)
    state = {
        "place": place,
        "spent": 0,  # It becomes a float.
        "key": jax.random.wrap_key_data(key),
        "arrow": jnp.float32([1, 0]),
        "nothing": jnp.zeros((0, 3)),
    }
    return state, observe(state)


def observe(state):
    return Seen(state["place"], [state["arrow"], jnp.float32(state["spent"])])


def step(state, action, key, slip=0.25):
    own, later = jax.random.split(state["key"])
    place = state["place"] + jnp.where(jax.random.uniform(key) < slip, 0, action - 1)
    arrow = jax.lax.fori_loop(0, 2, lambda _, x: TURN @ x, state["arrow"])
    spent = state["spent"] + jax.random.uniform(own)
    state = state | {"place": place, "spent": spent, "key": later, "arrow": arrow}
    info = {"cost": {"fuel": 0.5}, "is_success": place == 3, "arrow": arrow, "label": None}
    return state, observe(state), place == 3, jnp.abs(place) == 3, spent > 4, info


def legal(state):
    return jnp.array([state["place"] > -2, True, True])


def walk(**changes):
    parts = {"reset": reset, "step": step, "action_space": spaces.Discrete(3), "action_mask": legal}
    return atk.envs.from_jax(**parts | changes)


kept_walk = functools.cache(walk)


def play_both(env, begin, advance, steps, size=6, **tolerance):
    """Compares an env with an original, on the same keys and random legal actions.

    Each function is for one env, and gives its state and then a dict of what ours should have.
    Rows that end are left out from then on. Returns how many have terminated, and been truncated.
    """
    begin, advance = jax.jit(jax.vmap(begin)), jax.jit(jax.vmap(advance))
    generator, rows = np.random.default_rng(0), np.ones(size, bool)
    ends = np.zeros(2, int)

    def keys(time):
        return keys_for(tf.range(size), tf.constant([time, 7])).numpy()

    def require_equal(state, expected, **found):
        found |= {"mask": env.action_mask(state), "info": env.step_info(state)}
        found["player"] = env.player(state) if isinstance(env, atk.Game) else None
        for name, value in expected.items():
            jax.tree.map(
                lambda ours, theirs, name=name: np.testing.assert_allclose(
                    np.asarray(ours, float)[rows],
                    np.asarray(theirs, float)[rows],
                    err_msg=name,
                    **{"atol": 1e-5} | tolerance,
                ),
                found[name],
                value,
            )

    (state, observation), (original, expected) = (
        env.reset(size, tf.constant([0, 7])),
        begin(keys(0)),
    )
    require_equal(state, expected, observation=observation)
    for time in range(1, steps + 1):
        if isinstance(space := env.action_space, spaces.Box):
            action = np.float32(generator.uniform(-1, 1, (size, *space.shape)))
        else:
            mask = observation.get("action_mask") if isinstance(observation, dict) else None
            mask = env.action_mask(state) if mask is None else mask
            scores = 1 + generator.random((size, space.n))
            action = np.argmax(scores if mask is None else scores * np.asarray(mask), 1)
        state, *result = env.step(state, tf.constant(action), tf.constant([time, 7]))
        original, expected = advance(original, action, keys(time))
        found = dict(zip(("observation", "reward", "terminated", "truncated"), result, strict=True))
        require_equal(state, expected, **found)
        observation, flags = result[0], np.array(result[2:]) & rows
        ends, rows = ends + flags.sum(1), rows & ~flags.any(0)
    return tuple(ends)

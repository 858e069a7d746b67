import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import agents_tk as atk
from agents_tk.envs.jax_envs import bridge
from agents_tk.envs.jax_envs.products import equations, with_products_written_out
from agents_tk.envs.source import fingerprint
from exporters.runtime import internals
from tests.forking import forked
from tests.helpers import ROOT, stub_agent
from tests.jax_envs import own
from tests.jax_envs.own import kept_walk, play_both, walk

SEED = tf.constant([1, 2])


def changed_step(change):
    """Returns a step whose arrow goes through a function."""

    def step(state, action, key):
        return own.step(state | {"arrow": change(state["arrow"])}, action, key)

    return step


def call_python(arrow):
    return jax.pure_callback(np.negative, arrow, arrow)


def test_an_env_of_ones_own_equals_its_functions():
    def shown(state, seen):
        observation = {"place": seen.place, "parts": tuple(seen.parts)}
        return {"observation": observation, "mask": own.legal(state)}

    def begin(key):
        state, seen = own.reset(key)
        return state, shown(state, seen)

    def advance(*given):
        state, seen, reward, terminated, truncated, info = own.step(*given)
        info = {"cost": info["cost"], "is_success": info["is_success"]}
        ends = {"reward": reward, "terminated": terminated, "truncated": truncated, "info": info}
        return state, shown(state, seen) | ends

    terminated, truncated = play_both(kept_walk(), begin, advance, 14, size=24)
    assert terminated > 0
    assert truncated > 0
    assert kept_walk().observation_space["parts"][0] == spaces.Box(-np.inf, np.inf, (2,))


def test_restarting_a_few_rows_at_a_time_gives_the_same_starts(monkeypatch, run):
    monkeypatch.setattr(bridge, "_COSTLY_BYTES", 0)
    env, needed = kept_walk(), np.arange(17) % 3 == 1
    few = run(lambda needed: env.reset_rows(needed, SEED), needed)
    for ours, whole in zip(*map(tf.nest.flatten, (few, env.reset(17, SEED))), strict=True):
        np.testing.assert_array_equal(ours[needed], whole[needed])
        assert not ours[~needed].any()


@pytest.mark.parametrize(
    ("subscripts", "left", "right", "is_small"),
    [
        ("ij,jk->ik", (2, 3), (3, 4), True),
        ("jbi,kbj->bik", (3, 2, 4), (5, 2, 3), True),
        ("ijk,kj->i", (2, 3, 4), (4, 3), True),
        ("i,i->", (3,), (3,), True),
        ("ij,jk->ik", (2, 33), (33, 2), False),
    ],
)
def test_a_product_that_is_written_out_keeps_its_value(subscripts, left, right, is_small):
    def function(*pair):
        return jax.lax.cond(True, lambda: jnp.einsum(subscripts, *pair), lambda: jnp.zeros(shape))

    # Whole numbers, so that no order of adding can matter.
    pair = [np.float32(np.random.default_rng(0).integers(-9, 9, x)) for x in (left, right)]
    shape, rewritten = np.einsum(subscripts, *pair).shape, with_products_written_out(function)
    np.testing.assert_array_equal(jax.jit(rewritten)(*pair), np.einsum(subscripts, *pair))
    ops = {x.primitive.name for x in equations(jax.make_jaxpr(rewritten)(*pair))}
    assert ("dot_general" not in ops) == is_small


def test_linear_algebra_needs_no_kernel_of_jax():
    matrix = np.float32([[4, 2], [2, 5]])

    def solve(arrow):
        return jnp.linalg.solve(jnp.linalg.cholesky(matrix + arrow[1]), arrow)

    env = walk(step=changed_step(solve))
    observation = env.step(env.reset(1, SEED)[0], tf.constant([1]), SEED)[1]
    # The factor is [[2, 0], [1, 2]].
    expected = own.TURN @ own.TURN @ [0.5, -0.25]
    np.testing.assert_allclose(observation["parts"][0], [expected], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (call_python, "host callback, `pure_callback`"),
        (lambda x: (jax.debug.print("{}", x), x)[1], "host callback, `debug_"),
        (lambda x: jax.ffi.ffi_call("my_kernel", x)(x), "custom call `my_kernel`"),
        (lambda x: jnp.linalg.eigvalsh(jnp.diag(x)), "`eigh`, for which JAX makes a custom call"),
    ],
)
def test_what_cannot_be_compiled_is_named_with_the_way_out(change, cause):
    with pytest.raises(ValueError, match=f"{cause}.*python_envs=16"):
        walk(step=changed_step(change))


@pytest.mark.parametrize(
    "newer",
    [
        lambda module, version: (module, version + 99),
        lambda module, version: (module.replace(b"add_v1", b"add_v9"), version),
    ],
)
def test_a_jax_that_is_too_new_is_named(monkeypatch, newer):
    def call(module, version, *rest):
        return internals.call_stablehlo(*newer(module, version), *rest)

    monkeypatch.setattr(bridge, "call_stablehlo", call)
    with pytest.raises(ValueError, match=f"cannot read what JAX {jax.__version__} .*python_envs"):
        walk()


@pytest.mark.slow
def test_an_env_that_calls_python_runs_as_a_vector_env():
    env = walk(step=changed_step(call_python), python_envs=3, max_episode_steps=2)
    _, info = env.reset(seed=0)
    assert info["action_mask"].shape == (3, 3)
    assert not info["_is_success"].any()
    results = [env.step(np.ones(3, int)) for _ in range(2)]
    np.testing.assert_allclose(results[0][0]["parts"][0], [[0.28, -0.96]] * 3, atol=1e-6)
    assert [x[3].tolist() for x in results] == [[False] * 3, [True] * 3]
    logs = stub_agent(env).fit(env, 48, epochs=1, info_keys={"cost/fuel": "sum"}, verbose=0).history
    assert logs["episode_length"] == [2]
    assert logs["info/cost/fuel"] == [1]


def test_a_callback_never_sees_an_episode_that_has_ended():
    def step(time, action, key):
        pay = jax.pure_callback(lambda x: np.float32([1, 2, 4])[x], jnp.float32(0), time)
        return time + 1, 0.0, pay, time == 2, False

    env = walk(reset=lambda key: (0, 0.0), step=step, action_mask=None, python_envs=2)
    assert stub_agent(env).fit(env, 32, epochs=1, verbose=0).history["episode_return"] == [7]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda x: x + jnp.uint8(200), [200, 144, 88]),
        (lambda x: (~x).astype(bool), [1, 0, 1]),
        (lambda x: x + 0.5, [0.5, 1, 1.5]),
    ],
)
def test_a_python_zero_takes_the_type_that_step_gives_it(change, expected):
    def step(state, action, key):
        return change(state), change(state), 0, False, False

    env = walk(reset=lambda key: (0, 0), step=step, action_mask=None)
    state, observation = env.reset(1, SEED)
    for value in expected:
        state, observation, *_ = env.step(state, tf.constant([0]), SEED)
        assert observation.numpy().tolist() == [value]
    assert observation.dtype == env.observation_space.dtype


@pytest.mark.parametrize("python_envs", [None, 2])
def test_an_action_of_several_parts_arrives_whole(python_envs):
    def step(state, action, key):
        return None, 0.0, 10 * action[0] + action[1]["push"] @ jnp.float32([1, 2]), True, False

    space = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Dict(push=spaces.Box(-1, 1, (2,)))])
    parts = {"reset": lambda key: (None, 0.0), "step": step, "action_space": space}
    env = atk.envs.from_jax(**parts, python_envs=python_envs)
    result = atk.evaluate(lambda _: (3, {"push": np.float32([0.5, -1])}), env, episodes=2)
    assert result["episode_return"] == 28.5


def test_an_env_may_have_no_state():
    def step(state, action, key):
        return None, 0.0, action, True, False

    env = walk(reset=lambda key: (None, 0.0), step=step, action_mask=None)
    assert atk.evaluate(lambda _: 2, env, episodes=2)["episode_return"] == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reset": lambda key: own.reset(key)[0]}, r"`reset` must return \(state, observation\)"),
        ({"step": lambda *x: own.step(*x)[:4]}, "may add an `info`. Received: 4 values"),
        ({"step": lambda s, a, k: (s, 0, False, 1.0, False)}, "`terminated` must be one bool"),
        ({"step": lambda s, a, k: (s, 0, s["arrow"], False, False)}, "`reward` must be one"),
        ({"step": lambda s, a, k: (s | {"place": s["arrow"]}, 0, 0, 0, 0)}, r"state\['place'\]"),
        ({"step": lambda s, a, k: (s, 0, 0, 0, 0)}, r"observation\['parts'\]"),
        ({"action_space": 3}, "from `gymnasium.spaces`"),
        ({"max_episode_steps": 0}, "`max_episode_steps`"),
        ({"action_space": None}, r"missing: \['action_space'\]"),
        ({"env": own.reset}, "name its parts"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        walk(**changes)


@pytest.mark.slow
def test_the_fingerprint_follows_the_program_into_another_process():
    code = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import jax
from agents_tk.envs.source import fingerprint
from tests.jax_envs.own import walk
print(fingerprint(walk()), jax.config.jax_platforms)
"""
    assert forked("-c", code).stdout.split() == [fingerprint(kept_walk()), "cpu"]
    assert fingerprint(walk(step=functools.partial(own.step, slip=0.5))) != fingerprint(kept_walk())
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_a_program_holds_no_stack_frame_and_jax_is_left_as_it_was():
    limit = jax.config.jax_traceback_in_locations_limit
    assert b"own.py" not in vars(walk())["_step"].module
    assert jax.config.jax_traceback_in_locations_limit == limit != 0

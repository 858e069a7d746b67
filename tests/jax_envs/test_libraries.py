"""Each adapter against its library's own public `reset` and `step`."""

import brax.envs
import gymnax
import jax.numpy as jnp
import jumanji
import pgx
import pytest
from gymnasium import spaces
from gymnax.wrappers import FlattenObservationWrapper

import agents_tk as atk
from agents_tk.envs.options import with_options
from tests.jax_envs.own import play_both

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Brax System")]


def make(name, **options):
    return with_options(name, options)() if options else atk.envs.make(name)


def play_gymnax(env, original, params, steps):
    def begin(key):
        observation, state = original.reset(key, params)
        return state, {"observation": observation}

    def advance(state, action, key):
        _, state, reward, terminated, truncated, info = original.step(key, state, action, params)
        ends = {"reward": reward, "terminated": terminated, "truncated": truncated}
        return state, {"observation": info["final_observation"], **ends}

    return play_both(env, begin, advance, steps, size=24)


def test_gymnax_with_options_of_both_kinds():
    env = make("gymnax/Breakout-MinAtar", use_minimal_action_set=False, max_steps_in_episode=12)
    original, params = gymnax.make("Breakout-MinAtar", use_minimal_action_set=False)
    assert (env.action_space, env.max_episode_steps) == (spaces.Discrete(6), 12)
    assert min(play_gymnax(env, original, params.replace(max_steps_in_episode=12), 12)) > 0


def test_a_gymnax_wrapper_is_kept_and_so_is_chance():
    inner, params = gymnax.make("Catch-bsuite")
    env = atk.envs.from_jax(original := FlattenObservationWrapper(inner), params)
    assert env.observation_space == spaces.Box(0, 1, (50,))
    assert play_gymnax(env, original, params, 9) == (24, 0)
    pair = gymnax.make("FrozenLake-misc")
    assert play_gymnax(atk.envs.from_jax(pair), *pair, 9)[0] > 0


def play_brax(env, original, length, steps):
    def begin(key):
        state = original.reset(key)
        return (state, 0), {"observation": state.obs}

    def advance(carry, action, _):
        state, time = original.step(carry[0], action), carry[1] + 1
        ends = {"terminated": state.done, "truncated": (time >= length) & (state.done == 0)}
        shown = {"observation": state.obs, "reward": state.reward, "info": state.metrics}
        return (state, time), shown | ends

    return play_both(env, begin, advance, steps, size=12, atol=1e-3)


def test_brax():
    env = make("brax/inverted_pendulum", episode_length=5)
    assert min(play_brax(env, brax.envs.get_environment("inverted_pendulum"), 5, 5)) > 0


def test_brax_wrappers_that_the_loop_replaces_are_taken_off():
    env = atk.envs.from_jax(brax.envs.create("fast", episode_length=3, batch_size=4))
    assert play_brax(env, brax.envs.get_environment("fast"), 3, 3) == (0, 12)
    buried = brax.envs.Wrapper(brax.envs.create("fast"))
    with pytest.raises(ValueError, match="has a AutoResetWrapper"):
        atk.envs.from_jax(buried)


def test_playground():
    from mujoco_playground import registry

    options = {"episode_length": 4, "ctrl_dt": 0.02}
    original = registry.load("CartpoleBalance", config_overrides=options | {"impl": "jax"})
    assert play_brax(make("playground/CartpoleBalance", **options), original, 4, 4) == (0, 12)


def test_playground_keeps_its_privileged_state_for_the_critic():
    from mujoco_playground import wrapper

    class Robot(wrapper.Wrapper):
        def __init__(self):
            super().__init__(brax.envs.get_environment("fast"))
            self.env._config = {"episode_length": 7}  # noqa: SLF001

        def reset(self, key):
            return self.env.reset(key).replace(obs={"state": 0.0, "privileged_state": 1.0})

        def step(self, state, action):
            return state

    env = atk.envs.from_jax(Robot())
    assert env.max_episode_steps == 7
    assert list(atk.PPO(env, privileged=True).policy.spec.observation) == ["state"]


def play_jumanji(env, original, steps, to_action=lambda x: x):
    def shown(timestep):
        parts = timestep.observation._asdict()
        mask = parts["action_mask"].ravel()
        return {"observation": parts | {"action_mask": mask | ~mask.any()}}

    def begin(key):
        state, timestep = original.reset(key)
        return state, shown(timestep)

    def advance(state, action, _):
        state, timestep = original.step(state, to_action(action))
        ends = {"reward": timestep.reward, "terminated": timestep.last(), "truncated": False}
        return state, shown(timestep) | ends

    return play_both(env, begin, advance, steps)


def test_jumanji():
    options = {"num_rows": 2, "num_cols": 3, "time_limit": 15}
    env = make("jumanji/Snake-v1", **options)
    assert play_jumanji(env, jumanji.make("Snake-v1", **options), 15) == (6, 0)
    assert env.observation_space["grid"] == spaces.Box(0, 1, (2, 3, 5))


def test_a_jumanji_mask_over_pairs_makes_them_one_choice():
    original = jumanji.make("Minesweeper-v0")
    env = atk.envs.from_jax(original)
    assert env.action_space == spaces.Discrete(100)
    assert play_jumanji(env, original, 12, lambda x: jnp.stack([x // 10, x % 10]))[0] > 0
    with pytest.raises(ValueError, match="has a AutoResetWrapper"):
        atk.envs.from_jax(jumanji.wrappers.AutoResetWrapper(original))


@pytest.mark.parametrize(("name", "steps"), [("othello", 70), ("kuhn_poker", 3)])
def test_pgx(name, steps):
    original = pgx.make(name)

    def shown(state):
        seen = {"observation": state.observation, "mask": state.legal_action_mask}
        return seen | {"player": state.current_player}

    def begin(key):
        return (state := original.init(key)), shown(state)

    def advance(before, action, key):
        state = original.step(before, action, key)
        ends = {"reward": state.rewards[before.current_player], "terminated": state.terminated}
        return state, shown(state) | ends

    assert play_both(make(f"pgx/{name}"), begin, advance, steps) == (6, 0)


def test_an_option_leaves_the_size_that_an_id_gives():
    from agents_tk.envs.jax_envs import pgx_envs

    assert pgx_envs.make("go_9x9", komi=6.5)[0].id == "go_9x9"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gymnax/Breakout-Minatar", {}, "Did you mean `Breakout-MinAtar`"),
        ("brax/hopper", {"backed": "spring"}, "no option `backed`. Did you mean `backend`"),
        ("gymnax/CartPole-v1", {"gravity": "5"}, "`gravity` is the text '5'"),
        ("pgx/sparrow_mahjong", {}, "has 3 players"),
        ("pgx/tic_tac_toe", {"python_envs": 2}, "a game, which has to be compiled"),
    ],
)
def test_a_wrong_id_or_option_is_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        make(name, **options)

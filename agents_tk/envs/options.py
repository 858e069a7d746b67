"""An env's id or function, together with the keyword arguments to make it with."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv

from agents_tk.core.env_arguments import checked_options
from agents_tk.core.rules import parse_text, suggestion
from agents_tk.envs import registry
from agents_tk.envs.tensor_env import TensorEnv
from agents_tk.external.opened import is_address

Options = Mapping[str, Any]
_BY_KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
_SWITCH_WORDS = "yes", "no", "on", "off"


@dataclasses.dataclass(frozen=True)
class WithOptions:
    """Makes the env when it is called. An id that has a compiled twin makes Gymnasium's own."""

    env: str | Callable[..., Any]
    options: dict[str, Any]

    def __call__(self) -> Any:
        # A copy, since an env may write into a list that it is given.
        return _factory(self.env)(**copy.deepcopy(self.options))


def with_options(env: Any, options: Options | None) -> Any:
    """Returns what `EnvSource` takes, or names an option that the env does not have."""
    if options is None or not (options := checked_options(options)):
        return env
    if not _can_take_options(env):
        raise ValueError(
            f"`env_options` are for making an env, so give its id, its class or a function, and "
            f"not {env!r:.80}."
        )
    defaults, takes_others = _parameters(env)
    for key, value in options.items():
        if key not in defaults and not takes_others:
            raise ValueError(
                f"{_name(env)} has no option `{key}`.{suggestion(key, defaults)} Its options are: "
                f"{list(defaults) or 'none'}"
            )
        if isinstance(env, functools.partial) and key in env.keywords:
            raise ValueError(f"The option `{key}` is set by the `partial` too. Keep one.")
        _refuse_text_for_value(key, value, defaults.get(key, ""))
    return WithOptions(env, options)


def like(env: Any, options: Options | None, name: str | None, recorded: Options) -> Any:
    """As `with_options`. If `options` is None, `recorded` are those of the env called `name`.

    Another env gets those of them that it has, and does not set by itself.
    """
    if options is not None or isinstance(env, WithOptions):
        return with_options(env, options)
    if not (recorded and _can_take_options(env)):
        return env
    if _name(env) != name:
        (defaults, takes_others), own = _parameters(env), _set_by(env)
        keys = [key for key in recorded if key not in own and (takes_others or key in defaults)]
        recorded = {key: recorded[key] for key in keys}
    return with_options(env, recorded)


def as_trained(env: Any, options: Options | None, policy: Any) -> Any:
    """As `like`, by the record of an agent or of a loaded export."""
    return like(env, options, getattr(policy, "env_name", None), getattr(policy, "env_options", {}))


def _can_take_options(env: Any) -> bool:
    if isinstance(env, str):
        return not is_address(env)
    return callable(env) and not isinstance(env, gymnasium.Env | VectorEnv | TensorEnv)


def _factory(env: Any) -> Callable[..., Any]:
    return registry.find_factory(env, use_twin=False) if isinstance(env, str) else env


def _name(env: Any) -> str:
    return env if isinstance(env, str) else getattr(env, "__name__", "The env's function")


def _registered(env: Any) -> Any:
    return gymnasium.registry.get(env.rpartition(":")[2]) if isinstance(env, str) else None


def _set_by(env: Any) -> Options:
    if spec := _registered(env):
        return spec.kwargs
    return env.keywords if isinstance(env, functools.partial) else {}


def _parameters(env: Any) -> tuple[dict[str, Any], bool]:
    """Returns the default of each option that an env names, and whether it takes others too."""
    maker, limit = _factory(env), {"max_episode_steps": 1}
    if isinstance(env, str) and (built_in := registry.constructor(env)):
        maker, extra = built_in, {} if env in registry.GAMES else limit
    elif (spec := _registered(env)) and isinstance(maker, functools.partial):
        try:
            maker = spec.entry_point
            maker, extra = load_env_creator(maker) if isinstance(maker, str) else maker, limit
        except (ImportError, gymnasium.error.Error):  # Making it will name the missing package.
            return {}, True
    else:
        extra = {}
    parameters = inspect.signature(maker).parameters.values()
    defaults = {x.name: x.default for x in parameters if x.kind in _BY_KEYWORD}
    return extra | defaults, any(x.kind is x.VAR_KEYWORD for x in parameters)


def _refuse_text_for_value(key: str, value: Any, default: Any) -> None:
    """The text "false" would pass for True."""
    if not isinstance(value, str):
        return
    meant = parse_text(value)
    is_value = not isinstance(meant, str) or meant in _SWITCH_WORDS
    if (isinstance(default, int | float) and is_value) or (default is None and meant is None):
        raise ValueError(
            f"The option `{key}` is the text {value!r}, and its default is {default!r}. Give a "
            "number, true, false or None, with no quotes."
        )

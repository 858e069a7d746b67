"""Every hyperparameter, once: its type, default, meaning and range.

Constructors, saved configs and command-line flags all read these classes, so this module must not
import TensorFlow.
"""

import dataclasses
import difflib
import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Self

_COMPARISONS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "at_most": operator.le,
}


@dataclasses.dataclass(frozen=True)
class Rule:
    """What a value may be. `kind` is int, float, bool, str (with `choices`) or tuple (of ints)."""

    kind: type
    above: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    choices: tuple[str, ...] = ()
    optional: bool = False
    schedule: bool = False

    def check(self, name: str, value: Any) -> Any:
        """Returns `value` as a plain Python value, or raises a ValueError that names it."""
        if (value is None and self.optional) or (self.schedule and hasattr(value, "get_config")):
            return value
        if self.kind is tuple:
            if isinstance(value, tuple | list) and all(self._fits(size) for size in value):
                return tuple(int(size) for size in value)
        elif self._fits(value):
            return self.kind(value)
        raise ValueError(f"`{name}` must be {self}. Received: {name}={value!r}")

    def _fits(self, value: Any) -> bool:
        if self.kind is str:
            return isinstance(value, str) and value in self.choices
        if self.kind is bool:
            return value in (True, False)
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            return False
        return (
            math.isfinite(value)
            and (self.kind is float or value == math.floor(value))
            and all(_COMPARISONS[name](value, limit) for name, limit in self._limits())
        )

    def _limits(self) -> list[tuple[str, float]]:
        limits = [(name, getattr(self, name)) for name in _COMPARISONS]
        return [(name, limit) for name, limit in limits if limit is not None]

    def __str__(self) -> str:
        text = {
            int: "a whole number",
            float: "a number",
            bool: "True or False",
            str: "one of " + ", ".join(map(repr, self.choices)),
            tuple: "a list of whole numbers",
        }[self.kind]
        limits = " and ".join(f"{name.replace('_', ' ')} {limit}" for name, limit in self._limits())
        text += f", {limits}" if limits else ""
        text += ", or a Keras schedule" if self.schedule else ""
        return text + (", or None" if self.optional else "")


COUNT = Rule(int, at_least=1)
SEED = Rule(int, at_least=0, at_most=2**63 - 1)


def setting(default: Any, meaning: str, kind: type, **rule: Any) -> Any:
    """Declares a field of a settings class."""
    rule.setdefault("optional", default is None)
    metadata = {"meaning": meaning, "rule": Rule(kind, **rule)}
    return dataclasses.field(default=default, metadata=metadata)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the closest known word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean `{close[0]}`?" if close else ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseSettings:
    """Fields declared with `setting`, which are checked when the object is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = field.metadata["rule"].check(field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, value)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Makes settings from keyword arguments, with a suggestion for a misspelt one."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in arguments:
            if name not in names:
                hint = suggestion(name, names)
                raise TypeError(f"Unknown argument `{name}`.{hint} The settings are: {names}")
        return cls(**arguments)

    @classmethod
    def describe(cls) -> str:
        """Lists the settings for a docstring."""
        return "".join(
            f"        {field.name}={field.default!r}: {field.metadata['meaning']}\n"
            for field in dataclasses.fields(cls)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(BaseSettings):
    """The hyperparameters that every agent has."""

    discount: float = setting(
        0.99, "Weight of a reward one step later.", float, at_least=0, at_most=1
    )
    learning_rate: Any = setting(
        1e-3, "Step size of the default Adam optimizer.", float, at_least=0, schedule=True
    )
    rollout_length: int | None = setting(
        None,
        "Steps of each env in an iteration. None: 2048 over all envs, and at least 16 each.",
        int,
        at_least=1,
    )
    hidden_units: tuple[int, ...] = setting(
        (64, 64), "Layer sizes of the actor, and of the critic.", tuple, at_least=1
    )
    activation: str = setting(
        "tanh", "Activation of those layers.", str, choices=("tanh", "relu", "elu", "gelu", "silu")
    )
    recurrent: str | None = setting(
        None, "Gives the policy a memory of this kind.", str, choices=("gru", "lstm")
    )
    recurrent_units: int = setting(64, "Size of that memory.", int, at_least=1)
    normalize_observations: bool = setting(
        True, "Standardise observations by running statistics, which are exported.", bool
    )
    image_layout: str = setting(
        "auto",
        "Which axis of an image holds its channels. auto: the smaller end.",
        str,
        choices=("auto", "channels_first", "channels_last"),
    )
    max_gradient_norm: float | None = setting(
        0.5, "Clips the global norm of each gradient.", float, above=0, optional=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOSettings(Settings):
    """PPO's hyperparameters."""

    update_epochs: int = setting(10, "Passes over each rollout.", int, at_least=1)
    minibatches: int | None = setting(
        None, "Updates in each pass. None: one for every 256 steps, up to 32.", int, at_least=1
    )
    sequence_length: int = setting(
        32, "Most steps that a recurrent policy's gradient reaches back.", int, at_least=1
    )
    gae_lambda: float = setting(
        0.95, "Trades bias (0) against variance (1) in advantages.", float, at_least=0, at_most=1
    )
    clip_range: float = setting(
        0.2, "How far the probability ratio may move from 1 with profit.", float, above=0
    )
    value_clip_range: float | None = setting(
        None, "How far a value may move in an iteration with profit.", float, above=0
    )
    dual_clip: float | None = setting(
        None, "Caps the ratio where the advantage is negative.", float, above=1
    )
    target_kl: float | None = setting(
        None, "Ends an iteration's updates once the KL passes 1.5 times this.", float, above=0
    )
    entropy_coefficient: float = setting(0.0, "Weight of the entropy bonus.", float, at_least=0)
    value_coefficient: float = setting(0.5, "Weight of the value loss.", float, at_least=0)
    normalize_rewards: bool = setting(
        True, "Divide rewards by the running size of the return. Logs stay raw.", bool
    )
    initial_log_std: float = setting(
        0.0,
        "Log of the first spread of continuous actions, in half ranges.",
        float,
        at_least=-20,
        at_most=5,
    )


AGENT_SETTINGS: dict[str, type[Settings]] = {"ppo": PPOSettings}

"""A simulator's first message: its token, its spec and its settings."""

import hmac
import json
from typing import Any, NamedTuple

from gymnasium import spaces

from agents_tk.core.specs import EnvSpec, require_match
from agents_tk_client.noise import NOISE_CORRELATION
from agents_tk_client.spec import Leaf, as_given, parse_spec
from agents_tk_client.wire import Kind, Message, WireError
from exporters.formats.specs import named_leaves


class Hello(NamedTuple):
    """What a simulator is, and what it wants."""

    spec: EnvSpec
    settings: dict[str, Any]
    policy_formats: list[str]
    features: list[str]

    def require_match(self, spec: EnvSpec) -> None:
        """Raises unless a policy for `spec` suits this simulator."""
        try:
            require_match(spec, self.spec)
        except ValueError as error:
            raise WireError("spec", str(error)) from None
        pairs = (named_leaves(side.observation, "observation") for side in (spec, self.spec))
        for (name, ours), (_, theirs) in zip(*pairs, strict=True):
            if ours.categorical != theirs.categorical:
                raise WireError("spec", f"`{name}` has `choices` on only one side.")

    def require_features(self, policy: Message) -> None:
        """Raises if the simulator would pass over a part of this policy."""
        if NOISE_CORRELATION in policy.arrays and NOISE_CORRELATION not in self.features:
            raise WireError(
                "format",
                f"`{NOISE_CORRELATION}` is {policy.arrays[NOISE_CORRELATION]:g}, and this client "
                "has no such feature. Upgrade the client, or set that to 0.",
            )


def read_hello(message: Message, token: str) -> Hello:
    """Checks the token before all else that it can."""
    if message.kind != Kind.HELLO:
        raise WireError("malformed", f"The first message must be HELLO, not {message.kind.name}.")
    try:
        fields = json.loads(message.text)
        given = fields.get("token", "").encode()
    except (AttributeError, RecursionError, ValueError) as error:
        raise WireError("malformed", f"HELLO must hold a JSON object: {error}") from None
    if token and not hmac.compare_digest(given, token.encode()):
        raise WireError("token", "The token is missing or wrong. Give the trainer's own.")
    settings, formats = fields.get("settings", {}), fields.get("policy_formats", ["weights"])
    if not (isinstance(settings, dict) and isinstance(formats, list)):
        raise WireError("malformed", "`settings` must be an object, and `policy_formats` a list.")
    if not isinstance(features := fields.get("features", []), list):
        raise WireError("malformed", "`features` must be a list.")
    try:
        spec = parse_spec(fields.get("spec"))
        parts = (_space(spec.observation), _space(spec.action))
        env_spec = EnvSpec.from_spaces(*parts, masked=spec.is_masked)
    except ValueError as error:
        raise WireError("spec", str(error)) from None
    return Hello(env_spec, settings, _names(formats), _names(features))


def _names(given: list[Any]) -> list[str]:
    return [name[:20] for name in given[:16] if isinstance(name, str)]


def _space(leaves: dict[str, Leaf]) -> spaces.Space:
    space = as_given({key: _leaf_space(leaf) for key, leaf in leaves.items()})
    return spaces.Dict(space) if isinstance(space, dict) else space


def _leaf_space(leaf: Leaf) -> spaces.Space:
    if leaf.choices is None:
        return spaces.Box(leaf.minimum, leaf.maximum, leaf.shape, leaf.dtype.type)
    return spaces.MultiDiscrete(leaf.choices) if leaf.shape else spaces.Discrete(int(leaf.choices))

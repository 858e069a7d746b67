"""A simulator's connection to a trainer."""

import contextlib
import dataclasses
import json
import os
import select
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from agents_tk_client import networks
from agents_tk_client.addresses import (
    DEFAULT_ADDRESS,
    DEFAULT_TIMEOUT,
    TOKEN_VARIABLE,
    parse_address,
)
from agents_tk_client.episodes import EpisodeBuffer
from agents_tk_client.links import LINKS, Link
from agents_tk_client.noise import NOISE_CORRELATION
from agents_tk_client.policy import Decision, Policy
from agents_tk_client.spec import parse_spec
from agents_tk_client.wire import Kind, Message, WireError


@dataclasses.dataclass(frozen=True)
class Result:
    """How a call has ended. Only a success is true, and anything else closes the connection.

    Attributes:
        status: "success", "completed", "stopped", "timeout" or "unexpected".
        error: For the last two, one word for the cause. Otherwise None.
        message: The same for people.
        dropped_steps: The steps of this batch, if it was too stale to learn from. Otherwise 0.
    """

    status: str
    error: str | None = None
    message: str = ""
    dropped_steps: int = 0

    def __bool__(self) -> bool:
        return self.status == "success"


class Client:
    """Gets a policy from a trainer, acts with it, and trades episodes for its next version.

    Args:
        spec: The arrays of a step, such as
            `{"observation": {"shape": [4]}, "action": {"choices": 2}}`.
        address: `tcp://HOST:PORT` or `shm://NAME`.
        settings: Flags for `agents-tk train`, as in `{"agent": "dqn", "steps": 50_000}`. The first
            client's count, where the trainer has been given none.
        token: The trainer's token. None: the environment's AGENTS_TK_TOKEN, if there is one.
        timeout: The seconds after which a trainer that is absent or silent is given up on.
        policy_format: "weights", "onnx" or "litert". "auto": the first that both sides can do.
        seed: Seeds the drawing of actions.

    Attributes:
        steps_wanted: How many steps the trainer would like in the next batch.
    """

    def __init__(
        self,
        spec: Mapping[str, Any],
        address: str = DEFAULT_ADDRESS,
        *,
        settings: Mapping[str, Any] | None = None,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        policy_format: str = "auto",
        seed: int | None = None,
    ) -> None:
        self._spec, self._address = parse_spec(spec), parse_address(address)
        # The trainer's own address may be given, options and all.
        for name in self._address.options.keys() - {"timeout", "max_lag"}:
            raise ValueError(f"An address has no option `{name}`. It may have `timeout`.")
        timeout = float(self._address.options.get("timeout", timeout))
        formats = networks.installed_formats()
        if policy_format not in ("auto", *formats):
            raise ValueError(
                f'`policy_format` must be "auto" or one of {formats}. Received: {policy_format!r}. '
                f"Each needs a package: {networks.FORMATS}"
            )
        if not 0 < timeout < 1e8:
            raise ValueError(f"`timeout` must be seconds, above 0. Received: timeout={timeout!r}")
        hello = {
            "token": os.environ.get(TOKEN_VARIABLE, "") if token is None else token,
            "spec": dict(spec),
            "settings": dict(settings or {}),
            "policy_formats": formats if policy_format == "auto" else [policy_format],
            "features": [NOISE_CORRELATION],
        }
        self._hello = json.dumps(hello, default=lambda x: x.tolist())
        self._timeout, self._generator = timeout, np.random.default_rng(seed)
        self._link: Link | None = None
        self._policy: Policy | None = None
        self._ending = Result("unexpected", "disconnected", "Call `connect` first.")
        self.steps_wanted = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def policy_version(self) -> int | None:
        """The version of the policy that `act` uses, or None before there is one."""
        return None if self._policy is None else self._policy.version

    def connect(self) -> Result:
        """Waits for the trainer, sends the spec and the settings, and gets the first policy."""
        self.close()
        self._policy = None
        return self._call(self._introduce)

    def act(
        self,
        observation: Any,
        state: Any = None,
        action_mask: Any = None,
        greedy: bool = False,
        *,
        first: Any = None,
        instances: Any = None,
    ) -> Decision:
        """Runs the latest policy here. It still works once training has ended.

        Args:
            observation: A row for each instance that acts. A dict of them if the spec has names.
            state: The last decision's `state`, for a policy with a memory.
            action_mask: For each row, a flag for each choice, if the spec has masks. True is legal.
            greedy: Takes the best action. Steps to train on must be drawn.
            first: Whether each row begins an episode, so that its `state` is cleared.
            instances: The number of each row's instance, below 65,536. None: 0, 1, 2, ...
        """
        if self._policy is None:
            raise RuntimeError(
                f"There is no policy, as `connect` has not succeeded: {self._ending}"
            )
        return self._policy.act(observation, state, action_mask, first, instances, greedy)

    def send(self, episodes: EpisodeBuffer | Mapping[str, np.ndarray]) -> Result:
        """Sends a batch, and waits for the policy to go on with. A buffer is emptied.

        A dict holds the arrays of a batch as the wire format names them.
        """
        arrays = episodes.take() if isinstance(episodes, EpisodeBuffer) else episodes
        return self._call(lambda: self._ask(Message(Kind.EPISODES, "", arrays)))

    def stop(self) -> Result:
        """Ends training for all clients. The trainer finishes as it would at its last step."""
        return self._call(lambda: self._ask(Message(Kind.STOP)))

    def close(self) -> None:
        """Leaves. Training goes on with the other clients, or waits for one."""
        if self._link:
            self._link.close()
            self._link, self._ending = None, Result("stopped", None, "This client has left.")

    def _call(self, converse: Callable[[], Message | None]) -> Result:
        try:
            if (reply := converse()) is None:
                return self._ending
            if reply.kind == Kind.SUCCESS:
                return self._take(reply)
            if reply.kind < Kind.SUCCESS:
                raise WireError("malformed", f"The trainer has sent {reply.kind.name} out of turn.")
        except WireError as error:
            reply = error.as_message()
        except BaseException:
            self.close()  # Half a message may have gone, or be about to come.
            raise
        self.close()
        name, _, text = (
            reply.text.partition(": ") if reply.kind >= Kind.TIMEOUT else (None, "", reply.text)
        )
        self._ending = Result(reply.kind.name.lower(), name, text)
        return self._ending

    def _introduce(self) -> Message | None:
        deadline, (family, place) = time.monotonic() + self._timeout, self._address.endpoint()
        while self._link is None:
            connection = socket.socket(family)
            connection.settimeout(max(deadline - time.monotonic(), 0.1))
            if not connection.connect_ex(place):  # type: ignore[arg-type]
                self._link = LINKS[self._address.scheme](connection, self._timeout)
                break
            connection.close()
            if time.monotonic() > deadline:
                message = f"No trainer has listened at {self._address} in {self._timeout:g} s."
                raise WireError("silent", message)
            time.sleep(0.05)
        if (greeting := self._link.receive(largest_data=0)).kind != Kind.GREETING:
            return greeting
        self._link.take_greeting(greeting)
        return self._ask(Message(Kind.HELLO, self._hello))

    def _ask(self, request: Message) -> Message | None:
        if not (link := self._link):
            return None
        # A trainer that has ended the connection has said why, and may do so during a send.
        if not _has_arrived(link):
            try:
                link.send(request)
            except WireError as error:
                if error.name != "disconnected":
                    raise
        while (reply := link.receive()).kind == Kind.WAITING:
            pass
        return reply

    def _take(self, reply: Message) -> Result:
        try:
            if self._policy is None:
                self._policy = Policy(self._spec, reply, self._generator)
            self._policy.update(reply)
            self.steps_wanted = int(reply.arrays["steps_wanted"])
            return Result("success", dropped_steps=int(reply.arrays["dropped_steps"]))
        except Exception as error:  # The runtimes' errors have no base class.
            raise WireError("format", f"The policy cannot be loaded: {error!r}") from error


def _has_arrived(link: Link) -> bool:
    with contextlib.suppress(ValueError):  # `select` cannot take a high descriptor.
        return bool(select.select([link.connection], [], [], 0)[0])
    return False

"""What a client adds to a policy's state, so that an episode carries it wherever it goes."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exporters.formats.specs import ArraySpec, Nest, PolicySpec, named_leaves, pack
from exporters.runtime.interface import SEED_INPUT, Arrays, input_specs, output_specs

VERSION, EPISODE = "version", "episode"
_MEMORY = "memory"


class Tags:
    """Translates between the server's tensors, and the same with a number for each tag.

    A tag is 0 as an episode starts, like the rest of the state.

    Attributes:
        spec: The served policy's, with the tags in its state.
        memory: The names of the server's own inputs of state.
    """

    def __init__(self, served: PolicySpec, tags: Sequence[str]) -> None:
        self.tags, self._served = tuple(tags), served
        self._can_join = isinstance(served.state, dict) and not served.state.keys() & set(tags)
        state = self._tagged(served.state, ArraySpec((), "int64"))
        self.spec = dataclasses.replace(served, state=state)
        self._paths = {f"state/{tag}": tag for tag in tags}
        parts = [named_leaves(x, name) for name, x in _parts(self.spec).items()]
        paths = [path for part in parts for path, _ in part]
        # An input's name may differ from its path, and neither order is changed by the tags.
        names = dict(zip(paths, (name for name, _ in input_specs(self.spec)), strict=True))
        self._tag_inputs = {tag: names.pop(path) for path, tag in self._paths.items()}
        self._inputs = dict(zip((x for x, _ in input_specs(served)), names.values(), strict=True))
        self.memory = [x for x, path in zip(self._inputs, names, strict=True) if _is_state(path)]
        outputs = [path for path, _ in output_specs(self.spec) if path not in self._paths]
        self._outputs = dict(zip((x for x, _ in output_specs(served)), outputs, strict=True))

    def completed(self, state: Any, batch_shape: tuple[int, ...]) -> Any:
        """Returns a state with all the tags, which one from a local policy lacks."""
        zeros = np.zeros(batch_shape, np.int64)
        is_bare = self._served.state and not self._can_join
        if isinstance(state, Mapping) and not (is_bare and _MEMORY not in state):
            return {**dict.fromkeys(self.tags, zeros), **state} if self.tags else self._bare(state)
        return state if self._can_join else self._tagged(state, zeros)

    def split(self, inputs: Arrays) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Returns the server's inputs, and the tags."""
        served = {name: inputs[ours] for name, ours in self._inputs.items()}
        served |= {SEED_INPUT: inputs[SEED_INPUT]} if SEED_INPUT in inputs else {}
        return served, {tag: inputs[name] for tag, name in self._tag_inputs.items()}

    def join(self, outputs: Arrays, tags: Arrays) -> dict[str, np.ndarray]:
        """Returns the server's outputs with the tags among them."""
        named = {self._outputs.get(name, name): x for name, x in outputs.items()}
        return named | {path: tags[tag].copy() for path, tag in self._paths.items()}

    def nests(self, inputs: Arrays, outputs: Arrays) -> dict[str, Nest]:
        """Returns the observation, any mask, and the action, from the server's tensors."""
        nests = pack(tuple(_parts(self._served).values()), map(inputs.get, self._inputs))
        mask = {"action_mask": nests[2]} if self._served.action_mask else {}
        if mask and (names := getattr(self._served.action, "categories", ())):
            # By name, since the log does not say which actions there are, or in which order.
            mask["action_mask"] = [list(itertools.compress(names, row)) for row in nests[2]]
        action = pack(self._served.action, map(outputs.get, self._outputs))
        return {"observation": nests[0], **mask, "action": action}

    def _tagged(self, state: Any, tag: Any) -> Any:
        if not self.tags:
            return state
        entries = state if self._can_join else {_MEMORY: state} if self._served.state else {}
        return {**entries, **dict.fromkeys(self.tags, tag)}

    def _bare(self, state: Mapping[str, Any]) -> Any:
        return state if self._can_join else state.get(_MEMORY, ())


def _parts(spec: PolicySpec) -> dict[str, Nest]:
    return {"observation": spec.observation, "state": spec.state, "action_mask": spec.action_mask}


def _is_state(path: str) -> bool:
    return path.partition("/")[0] == "state"

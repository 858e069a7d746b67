"""Lets `keras.saving.load_model` find agents whose modules have not been imported yet."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

import wrapt

KERAS_PACKAGE = "agents_tk"


@dataclasses.dataclass(frozen=True)
class _DeferredClass:
    """Holds a class's place in Keras's registry, until the class registers itself on import."""

    module: str
    name: str

    def from_config(self, config: dict[str, Any]) -> Any:
        return getattr(importlib.import_module(self.module), self.name).from_config(config)


def register_with_keras(modules: Mapping[str, str]) -> None:
    """Registers each class, given as name and module, as soon as anything imports Keras."""

    def register(keras: Any) -> None:
        registry = keras.saving.get_custom_objects()
        for name, module in modules.items():
            registry.setdefault(f"{KERAS_PACKAGE}>{name}", _DeferredClass(module, name))

    wrapt.register_post_import_hook(register, "keras")

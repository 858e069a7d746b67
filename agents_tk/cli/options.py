"""Typed flags, made from the settings classes."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import click

from agents_tk.settings import BaseSettings, Rule


class Checked(click.ParamType):
    """A value as people type it: `1e6` or `100_000` for a count, `64,64` for a list, `none`."""

    def __init__(self, rule: Rule) -> None:
        self.rule = dataclasses.replace(rule, schedule=False)
        self.name = {int: "integer", float: "number", tuple: "n,n,..."}.get(rule.kind, "text")

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str | None:
        return "|".join(self.rule.choices) or None

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.rule.check("value", self._parse(str(value)))
        except ValueError:
            self.fail(f"it must be {self.rule}, not {value!r}.", param, ctx)

    def _parse(self, text: str) -> Any:
        word = text.strip().lower()
        if word == "none":
            return None
        if self.rule.kind is tuple:
            return [float(part) for part in re.split(r"[\s,]+", word.strip("[]()")) if part]
        if self.rule.kind is str:
            return word
        return int(word) if word.isdecimal() else float(word)


def settings_options(*classes: type[BaseSettings]) -> Callable[[Any], Any]:
    """Adds a flag for each field of the classes."""
    fields = {field.name: field for cls in classes for field in dataclasses.fields(cls)}

    def decorate(command: Any) -> Any:
        for field in reversed(fields.values()):
            rule, flag = field.metadata["rule"], field.name.replace("_", "-")
            default = re.sub(r"[() ]", "", str(field.default)).lower()
            text = f"{field.metadata['meaning']}  [default: {default}]"
            if rule.kind is bool:
                command = click.option(f"--{flag}/--no-{flag}", default=None, help=text)(command)
            else:
                command = click.option(f"--{flag}", type=Checked(rule), help=text)(command)
        return command

    return decorate


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Keeps the flags that were typed, so that the others do not hide a preset."""
    source = click.get_current_context().get_parameter_source
    typed = click.core.ParameterSource.COMMANDLINE
    return {name: value for name, value in values.items() if source(name) is typed}

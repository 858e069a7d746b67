"""What Sphinx needs to know of this project: tables of settings, and links from names in code."""

import dataclasses
import inspect
import re

import keras
from docutils import nodes
from sphinx import addnodes
from sphinx.util.inspect import stringify_signature

from agents_tk.cli import commands
from agents_tk.core.rules import BaseSettings
from agents_tk.settings.shared import AgentSettings

COMMANDS = {f"agents-tk {name}" for name in commands.commands}
WRITTEN_DEFAULT = re.compile(r"  \[(?:default: )?([^\[\n]+)\]$", re.MULTILINE)
PUBLIC_NAME = re.compile(r"(atk|exporters|agents_tk_client)\.[\w.]+")


def table_of(settings):
    """Returns the lines of two tables in reStructuredText, with an agent's own settings first."""
    fields, general = dataclasses.fields(settings), AgentSettings.fields()
    return [
        *("", ".. rubric:: Settings", ""),
        "Each setting is shown with its default. :doc:`/reference/settings` explains the column",
        "Change, and the defaults that follow the task.",
        *rows_of([field for field in fields if field.name not in general]),
        *(".. rubric:: General settings", ""),
        "Most agents have these settings, though the defaults differ.",
        *rows_of([field for field in fields if field.name in general]),
    ]


def rows_of(fields):
    lines = ["", ".. list-table::", "   :header-rows: 1", ""]
    lines += ["   * - Setting", "     - Meaning", "     - Change"]
    for field in fields:
        meaning, rule, change = (field.metadata[key] for key in ("meaning", "rule", "change"))
        lines += [f"   * - | `{field.name}`", f"       | = `{field.default!r}`"]
        lines.append(f"     - | {meaning}")
        if rule.kind is not bool:
            lines.append(f"       | *Allowed: {rule}.*")
        lines.append(f"     - | {change}")
    return [*lines, ""]


def is_settings(thing):
    return isinstance(thing, type) and issubclass(thing, BaseSettings)


def tabulate_settings(app, kind, name, thing, options, lines):
    """Puts a table in the place of the list that `help` shows."""
    if "Settings:" in lines:
        lines[lines.index("Settings:") :] = table_of(thing.Settings)
    elif is_settings(thing):
        lines += table_of(thing)


def shorten_signature(app, kind, name, thing, options, signature, returned):
    if is_settings(thing):
        return "(**settings)", None
    if isinstance(thing, type) and issubclass(thing, keras.Layer):
        # Keras's `__new__` would show as `(*args, **kwargs)`.
        _, *arguments = inspect.signature(thing.__init__).parameters.values()
        return stringify_signature(inspect.Signature(arguments), show_annotation=False), None
    return None


def show_defaults_alike(app, context, lines):
    """A default that is written into a flag's help gets the field that Click's own have."""
    lines[:] = WRITTEN_DEFAULT.sub(r"\n\n    :default: \1", "\n".join(lines)).split("\n")


def link_names(app, document):
    """Links `atk.PPO` and `agents-tk train` to their entries, with no markup that GitHub lacks."""
    for code in list(document.findall(nodes.literal)):
        is_in_link = isinstance(code.parent, nodes.reference | addnodes.pending_xref | nodes.title)
        if PUBLIC_NAME.fullmatch(name := code.astext()) and not is_in_link:
            target = re.sub(r"^atk\.", "agents_tk.", name)
            link = addnodes.pending_xref(refdomain="py", reftype="obj", reftarget=target)
            code.replace_self(link)
            link.append(code)
        elif name in COMMANDS and not is_in_link:
            page = app.builder.get_relative_uri(app.env.docname, "reference/commands")
            link = nodes.reference(refuri=f"{page}#{name.replace(' ', '-')}", internal=True)
            code.replace_self(link)
            link.append(code)


def setup(app):
    app.setup_extension("sphinx.ext.autodoc")
    app.setup_extension("sphinx_click")
    # Before Napoleon, which would read the list as text.
    app.connect("autodoc-process-docstring", tabulate_settings, priority=400)
    app.connect("autodoc-process-signature", shorten_signature)
    app.connect("sphinx-click-process-options", show_defaults_alike)
    app.connect("doctree-read", link_names)
    return {"parallel_read_safe": True}

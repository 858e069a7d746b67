"""A run's commands as Model Context Protocol tools."""

from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Any

from agents_tk.control import client
from exporters.extras import needing_extra

GROUPS = {
    "observe": ("status", "parameters", "events"),
    "pause": ("pause", "resume"),
    "tune": ("set_parameter", "recompile"),
    "checkpoint": ("checkpoint",),
    "evaluate": ("evaluate",),
    "export": ("export",),
    "stop": ("stop",),
}
OFF_BY_DEFAULT = ("stop",)
_INSTRUCTIONS = (
    "These tools watch and steer one reinforcement-learning run. Give a steering tool the "
    "`revision` from `status` as `expected_revision`, and it is rejected if anyone has steered "
    "since."
)
Reply = dict[str, Any]


def serve(run: Path, groups: Collection[str]) -> None:
    """Offers the tools of these groups on standard input and output, until the client leaves."""
    with needing_extra("mcp"):
        from mcp.server import MCPServer
        from mcp.types import ToolAnnotations
    server = MCPServer(
        "agents-tk",
        instructions=_INSTRUCTIONS,
        version=metadata.version("agents-tk"),
        log_level="WARNING",
    )
    for group in groups:
        hints = ToolAnnotations(
            read_only_hint=group == "observe", destructive_hint=group in ("tune", "stop")
        )
        for name in GROUPS[group]:
            server.add_tool(getattr(_Tools(run), name), annotations=hints)
    server.run()


class _Tools:
    """The docstrings are the tools' descriptions."""

    def __init__(self, run: Path) -> None:
        self._run = run

    def status(self) -> Reply:
        """Returns the run's state, env steps, revision, metrics, timings and pending changes."""
        return self._ask("status")

    def parameters(self) -> Reply:
        """Lists each parameter's value, type, range, and class: what a change of it needs."""
        return self._ask("parameters")

    def events(self, cursor: int = 0) -> Reply:
        """Returns epochs, results and changes of state since `cursor`, and the next cursor."""
        return self._ask("events", cursor=cursor)

    def pause(self, expected_revision: int | None = None) -> Reply:
        """Pauses training."""
        return self._ask("pause", expected_revision=expected_revision)

    def resume(self, expected_revision: int | None = None) -> Reply:
        """Resumes paused training."""
        return self._ask("resume", expected_revision=expected_revision)

    def set_parameter(self, name: str, value: Any, expected_revision: int | None = None) -> Reply:
        """Sets a parameter. A hot one changes at once. Others wait for recompile."""
        return self._ask("set", name=name, value=value, expected_revision=expected_revision)

    def recompile(self, expected_revision: int | None = None) -> Reply:
        """Applies the changes that wait for a recompile. The run must be paused."""
        return self._ask("recompile", expected_revision=expected_revision)

    def checkpoint(self) -> Reply:
        """Saves a checkpoint, and returns its folder."""
        return self._ask("checkpoint")

    def evaluate(self, episodes: int = 20) -> Reply:
        """Plays greedy episodes while training waits, and returns their mean return and length."""
        return self._ask("evaluate", episodes=episodes)

    def export(self) -> Reply:
        """Exports the policy as a new version, which a server may pick up, and returns its path."""
        return self._ask("export")

    def stop(self, expected_revision: int | None = None) -> Reply:
        """Ends training, as if all its steps were done."""
        return self._ask("stop", expected_revision=expected_revision)

    def _ask(self, command: str, **arguments: Any) -> Reply:
        from mcp.server.mcpserver.exceptions import ToolError

        try:
            reply = client.ask(self._run, command, **arguments)
        except (OSError, ValueError) as error:
            raise ToolError(str(error)) from error
        if reply.get("applied") is False:
            raise ToolError(f"Command {reply['sequence']} is rejected. {reply['reason']}")
        return reply

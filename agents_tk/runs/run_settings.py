"""The options of a run."""

from agents_tk.core.rules import MODE, REBUILD, BaseSettings, setting
from agents_tk.settings.presets import DEFAULT_STEPS


class RunSettings(BaseSettings):
    """What a run needs besides the agent's hyperparameters."""

    steps: int = setting(
        DEFAULT_STEPS,
        "Env steps to train for, or rows of a dataset to draw: by default all at least.",
        at_least=1,
    )
    seed: int | None = setting(
        None, "Fixes the whole run. None: pick one.", int, at_least=0, at_most=2**63 - 1
    )
    num_envs: int | None = setting(None, "Envs that run side by side. None: 16.", int, at_least=1)
    processes: int | str = setting(
        "auto", "Processes that share out Python envs.", int, at_least=1, choices=("auto",)
    )
    workers: int = setting(0, "Ray actors that share out the envs.", at_least=0)
    max_lag: int = setting(4, "Versions by which a worker's rollout may be old.", at_least=0)
    epochs: int = setting(20, "Most times to log and checkpoint.", at_least=1)
    validation_episodes: int | None = setting(
        None,
        "Episodes to score the greedy policy on after each epoch. None: 10, after as many epochs "
        "as cost little.",
        int,
        at_least=0,
    )
    validation_split: float = setting(
        0.0,
        "Share of a dataset to hold out, and to estimate the policy on after each epoch. For a "
        "dataset the default is 0.2.",
        change=REBUILD,
        at_least=0,
        at_most=0.9,
    )
    monitor: str | None = setting(
        None,
        "The column of the logs that picks the best checkpoint. None: the return, that of "
        "validation if there is any.",
        str,
        is_free_text=True,
    )
    monitor_mode: str = setting("max", "Which end of the monitor is best.", choices=MODE.choices)
    export: str = setting(
        "best", "Export the best policy by validation, or the last.", choices=("best", "last")
    )
    target_return: float | None = setting(
        None, "Stop at this mean return: that of validation, if there is any.", float, REBUILD
    )
    time_budget: float | None = setting(
        None, "Stop after this many seconds.", float, REBUILD, above=0
    )
    checkpoint_seconds: float | None = setting(
        600.0, "Also checkpoint when the last is this old.", change=REBUILD, above=0, optional=True
    )
    keep_checkpoints: int | None = setting(
        3, "How many of the newest stay, besides the best.", at_least=1, optional=True
    )
    wrappers_applied: bool = setting(
        False, "The serving side applies the env's wrappers that an export cannot hold."
    )

    @property
    def is_validated(self) -> bool:
        """Whether every epoch's logs have validation's figures."""
        return bool(self.validation_episodes or self.validation_split)

    def scored_return(self) -> str:
        """Returns the column of the logs whose return says most."""
        return "val_episode_return" if self.is_validated else "episode_return"

    def monitored(self) -> str:
        """Returns the column of the logs that picks the best."""
        return self.monitor or self.scored_return()

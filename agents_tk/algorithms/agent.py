"""What every agent is: a Keras model with an RL `fit`, which acts, saves and exports."""

import abc
import inspect
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn, Self

import keras

from agents_tk.algorithms import presets
from agents_tk.algorithms.compiling import OWN_LOSS
from agents_tk.algorithms.learning import LearningModel
from agents_tk.algorithms.storage import USERS_PACKAGE
from agents_tk.core import xla_start
from agents_tk.core.annealing import FitSpan
from agents_tk.core.coefficients import Coefficients
from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.logs import LogVector
from agents_tk.core.randomness import RootSeed
from agents_tk.core.replicas import Replicas
from agents_tk.core.rules import SEED
from agents_tk.core.specs import EnvSpec
from agents_tk.core.types import Logs, Nest, Rollout
from agents_tk.datasets.dataset import Dataset
from agents_tk.envs.options import Options, as_trained, with_options
from agents_tk.envs.source import EnvLike, EnvSource
from agents_tk.networks import intrinsic
from agents_tk.networks.encoder import image_notes
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.networks.user_layers import require_apart
from agents_tk.policies.actions import require_servable
from agents_tk.policies.exportable import ExportablePolicy
from agents_tk.settings.shared import AgentSettings
from agents_tk.training import evaluation, loop
from agents_tk.training.consent import Consent
from agents_tk.training.own_loop import OwnLoop
from agents_tk.training.progress import Verbosity
from agents_tk.training.provenance import provenance
from agents_tk.training.state import TrainState
from agents_tk.training.trainer import Trainer
from exporters import PolicySaver
from exporters.formats.manifest import metadata_record
from exporters.formats.wrapper_stack import WrapperStack
from exporters.runtime.acting import Actor
from exporters.runtime.internals import outside_any_scope

# Keras's `fit` calls these, and an agent's never would.
_NEVER_CALLED = "train_step", "test_step", "compute_loss", "compute_metrics"


class Agent(LearningModel):
    """The base class of all agents. For a new algorithm, subclass one of those in `algorithms`.

    Args:
        env: Any env that `fit` takes, or an `EnvSpec`. Only its spec is kept.
        seed: Fixes the weights and all of training. None picks one, and keeps it as `seed`.
        env_options: Keyword arguments for making an env that is given by its id or a function.
        **arguments: Keras models by their `network_names`, and any of the `Settings`.

    Attributes:
        spec: The `EnvSpec` that the agent was made for.
        env_name: The id or class of the env that it last trained on, or was made for.
        env_options: That env's options, which `fit`, `collect` and `evaluate` default to.
        planned_steps: For an agent from `from_preset`, the env steps to train it for.
        seed: The seed of its weights and of all its training.
        settings: Its hyperparameters. While it learns, the hot ones are tensors.
        env_steps: A variable that counts all the env steps it has trained on.
        policy: What acts, and is exported.
        layer_maker: Makes layers whose first weights follow from the seed.
    """

    Settings: ClassVar[type[AgentSettings]] = AgentSettings
    # The constructor's arguments that are Keras models.
    network_names: ClassVar[tuple[str, ...]] = ("encoder", "network")

    def __init__(
        self,
        env: EnvLike | EnvSpec,
        *,
        seed: int | None = None,
        env_options: Options | None = None,
        **arguments: Any,
    ) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"agents-tk needs Keras's TensorFlow back end, not {keras.backend.backend()!r}. "
                "Set KERAS_BACKEND=tensorflow."
            )
        xla_start.start()
        super().__init__(name=arguments.pop("name", type(self).__name__.lower()))
        networks = {name: arguments.pop(name, None) for name in self.network_names}
        if is_logged := isinstance(env, Dataset):
            arguments = self.Settings.for_logs | arguments
        self.settings = self.Settings.from_arguments(arguments, self.network_names)
        require_apart(networks)
        # In a closure, or Keras would save them under this name too.
        self._user_networks = lambda: networks
        self.replicas = Replicas()
        seed = secrets.randbelow(2**31) if seed is None else SEED.check("seed", seed)
        self.seed = self.replicas.poll(seed)[0]
        self.root_seed = RootSeed(self.seed)
        self.train_state, self.log_vector = TrainState(), LogVector()
        if isinstance(env := with_options(env, env_options), EnvSpec):
            self.spec, wrappers = env, WrapperStack()
        else:
            with EnvSource(env) as source:
                self.spec, wrappers = source.spec, source.wrappers
                self.train_state.note_env(source, is_learnt=False)
        require_servable(self.spec, type(self).__name__, self.settings.actions, is_logged)
        self._choose_for_task()
        # int64, because TensorFlow keeps int32 variables on the host.
        self.iterations = self.add_weight((), "zeros", "int64", trainable=False, name="iterations")
        self.env_steps = self.add_weight((), "zeros", "int64", trainable=False, name="env_steps")
        self.coefficients = Coefficients(self.settings, self.env_steps.value)
        self.fit_span = FitSpan(self.env_steps.value)
        self.trainer = Trainer(self, self.train_state)
        self._own_loop, self.layer_maker = OwnLoop(self.trainer), LayerMaker(self.seed)

        self.policy = self.make_policy()
        if not isinstance(self.policy, ExportablePolicy):
            raise TypeError(
                f"`{type(self).__name__}.make_policy` must return a policy, such as an "
                f"`ActorCritic` or a `QPolicy`. Received: {self.policy!r}"
            )
        self.make_networks()
        self._make_state()
        self._require_built(networks)
        if wrappers.wrappers:  # A Distiller's policy is its student's, and has its own.
            self.enter(wrappers)
        self.intrinsic = None
        if kind := self.settings.intrinsic_reward:
            self.intrinsic = intrinsic.KINDS[kind](self.spec, self.settings, self.seed)
        self.built = True
        self.compile()
        self.follow_settings()
        self._is_made = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _NEVER_CALLED:
            if getattr(cls, name) is not getattr(keras.Model, name):
                raise TypeError(f"An agent never calls `{cls.__name__}.{name}`. {OWN_LOSS}")
        for base in cls.__bases__:
            if not issubclass(cls.Settings, needed := getattr(base, "Settings", AgentSettings)):
                raise TypeError(
                    f"`{cls.__name__}.Settings` must be a subclass of `{base.__name__}.Settings`, "
                    f"which is {needed.__name__}."
                )
        if cls.__doc__ and cls.__doc__.rstrip().endswith("Settings:"):
            cls.__doc__ = cls.__doc__.rstrip(" ") + cls.Settings.describe()
        if not inspect.isabstract(cls):
            package = KERAS_PACKAGE if cls.__module__.startswith("agents_tk.") else USERS_PACKAGE
            keras.saving.register_keras_serializable(package)(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss" and value is None:  # Keras's own attribute, which would hide the method.
            return
        if name in _NEVER_CALLED:
            raise TypeError(f"An agent never calls `{name}`. {OWN_LOSS}")
        if vars(self).get("_is_made"):
            self._refuse_as_setting(name)
        super().__setattr__(name, value)

    @classmethod
    def from_preset(cls, env: str, *, steps: int | None = None, **arguments: Any) -> Self:
        """Makes the agent that `agents-tk train` would, with any tuned settings for the env.

        Args:
            env: The env's id.
            steps: The env steps that it will train for, in all calls of `fit`. Its learning rate
                is annealed over them. None: the preset's. They become `planned_steps`.
            **arguments: The constructor's, and `num_envs`. They override the preset.
        """
        return presets.make_agent(cls, env, steps, arguments)

    @abc.abstractmethod
    def make_policy(self) -> ExportablePolicy:
        """Returns the policy, from `spec`, `settings`, `layer_maker` and `user_networks()`."""

    def make_networks(self) -> None:
        """Makes and builds any layers that only learning needs, as attributes."""

    def fit(
        self,
        env: EnvLike,
        steps: int,
        *,
        epochs: int | None = None,
        num_envs: int | None = None,
        env_options: Options | None = None,
        info_keys: Mapping[str, str] | None = None,
        validation_env: EnvLike | None = None,
        validation_episodes: int = evaluation.DEFAULT_EPISODES,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        verbose: Verbosity = "auto",
        initial_step: int = 0,
        aggregation: Literal["mean", "last"] = "mean",
        processes: int | Literal["auto"] = "auto",
        workers: int = 0,
        ray_address: str | None = None,
        max_lag: int = 4,
    ) -> keras.callbacks.History:
        """Trains. A second call continues the first.

        Args:
            env: A Gymnasium id, a `gymnasium.Env`, a `VectorEnv`, a `TensorEnv`, a TF-Agents
                `PyEnvironment`, or a function that makes one. An id with a compiled twin uses that.
                Or a dataset, `Simulators`, or an address: `tcp://`, `shm://` or `godot://`.
            steps: Env steps to take over all envs, or rows to draw, rounded up to whole iterations.
            epochs: How many periods to cut them into. Each ends with validation, logging and the
                callbacks' epoch hooks. The default is 10, or one an iteration if that is fewer.
            num_envs: How many envs run side by side. The default is that of the call before, or
                16. But an `Env` instance is one env, and a `VectorEnv` has its own number.
            env_options: Keyword arguments for making the envs. None: the agent's.
            info_keys: Keys of the env's `info` to log, each with how it is summed up over an
                episode: "sum", "mean", "max" or "last". `{"cost": "sum"}` logs `info/cost`.
            validation_env: An env on which the greedy policy is scored after each epoch, as
                `val_episode_return` and `val_episode_length`. On a dataset it is estimated.
            validation_episodes: How many episodes that score averages.
            callbacks: Keras callbacks.
            verbose: 0 is silent, 1 draws a bar, and 2 prints a line an epoch. "auto" is 1 in a
                terminal or a notebook, and 2 elsewhere.
            initial_step: How many of `steps` were taken before, by a call that was cut short.
            aggregation: Whether the losses in the logs are means over the epoch so far, or over
                its last iteration.
            processes: How many processes share out Python envs, this one included. "auto" uses
                more than one for the id of an installed env, where that turns out quicker.
            workers: How many Ray actors share out the envs. With 0 they run in this process.
            ray_address: The Ray cluster for them. None: a private one on this machine.
            max_lag: How many versions old a worker's rollout may be. PPO and PQN take only fresh.

        Returns:
            A Keras `History`, with the logs of each epoch.
        """
        self._choose_for_fit(steps)
        self.follow_changes()
        with outside_any_scope(), self._own_loop.set_aside():
            return loop.fit(
                self.trainer,
                as_trained(env, env_options, self),
                steps,
                epochs=epochs,
                info_keys=info_keys,
                num_envs=num_envs,
                validation_env=validation_env,
                validation_episodes=validation_episodes,
                callbacks=callbacks,
                verbose=verbose,
                initial_step=initial_step,
                aggregation=aggregation,
                processes=processes,
                workers=workers,
                ray_address=ray_address,
                max_lag=max_lag,
            )

    def collect(
        self,
        env: EnvLike,
        steps: int,
        *,
        num_envs: int | None = None,
        info_keys: Mapping[str, str] | None = None,
    ) -> Rollout:
        """Plays as training does, and learns nothing. A second call goes on with the same episodes.

        Args:
            env: As in `fit`, but no simulators, and no `Game` without an opponent.
            steps: Env steps to take, over all envs, rounded up to as many in each.
            num_envs: As in `fit`.
            info_keys: As in `fit`, for the logs of `train_on_rollout`.

        Returns:
            A `Rollout`, whose `transitions` are `[steps / num_envs, num_envs]` tensors.
        """
        return self._own_loop.collect(as_trained(env, None, self), steps, num_envs, info_keys)

    def train_on_rollout(self, rollout: Rollout) -> Logs:
        """Learns from what `collect` has returned, as one iteration of `fit`. Returns the logs."""
        self._follow_frozen_layers()
        return self._own_loop.train(rollout, self._run_own_iteration)

    def replay_buffer(self) -> Any:
        """Returns the replay buffer, of an agent that has one."""
        raise TypeError(
            f"{type(self).__name__} has no replay buffer: `train_on_rollout` learns from each "
            "rollout, and drops it."
        )

    def timings(self) -> dict[str, Any]:
        """Returns the seconds that `fit` has spent on each kind of work, and a GPU's memory."""
        return self.trainer.timings.report()

    def evaluate(self, env: EnvLike, **options: Any) -> dict[str, Any]:
        """Plays episodes, and returns their figures. Takes the options of `agents_tk.evaluate`."""
        return evaluation.evaluate(self, env, **options)

    def act(
        self, observation: Any, state: Any = None, action_mask: Any = None, greedy: bool = True
    ) -> tuple[Nest, Nest]:
        return self._actor.act(self.policy.without_hidden(observation), state, action_mask, greedy)

    act.__doc__ = Actor.act.__doc__

    def act_with_info(
        self, observation: Any, state: Any = None, action_mask: Any = None, greedy: bool = True
    ) -> tuple[Nest, Nest, dict[str, Any]]:
        seen = self.policy.without_hidden(observation)
        return self._actor.act_with_info(seen, state, action_mask, greedy)

    act_with_info.__doc__ = Actor.act_with_info.__doc__

    def export(
        self,
        base: str | os.PathLike[str],
        *,
        allow_changes: bool = False,
        wrappers_applied: bool = False,
        stage: bool = False,
        metadata: Mapping[str, Any] | None = None,
    ) -> str:
        """Writes the policy as the next numbered SavedModel under `base`, and returns its path.

        Of a strategy's processes only the chief writes, and the others return "".

        Args:
            base: A local folder, which a server may be polling.
            allow_changes: Whether it may take or give other things than the live version does.
            wrappers_applied: Says that the serving side applies those of the env's wrappers that
                an export cannot hold.
            stage: Whether it is to wait in `base/staged`, and go live only once it is promoted.
            metadata: Your own plain values, such as a commit, which `agents-tk versions` shows.
        """
        consent = Consent(allow_changes, wrappers_applied, stage)
        return self.export_version(base, metadata_record(metadata), consent)

    def export_version(
        self, base: str | os.PathLike[str], notes: Logs, consent: Consent, policy: Any = None
    ) -> str:
        """Does the work of `export`, with more `notes` for the manifest, or another `policy`."""
        self.require_update()
        if not self.replicas.is_chief:
            return ""
        record = provenance(self) | notes
        with outside_any_scope():
            saver = self.make_saver(consent, policy)
            return saver.export(
                base, record, allow_changes=consent.allow_changes, stage=consent.stage
            )

    def make_saver(self, consent: Consent, policy: Any = None) -> PolicySaver:
        """Traces the policy for an export, or raises if it cannot be exported."""
        return PolicySaver(
            policy or self.policy,
            train_step=self.optimizer.iterations,
            metadata={"env_steps": self.env_steps},
            wrappers_applied=consent.wrappers_applied,
        )

    def require_update(self) -> None:
        """Raises if training has ended, or still is, inside a warm-up."""

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Prints the policy's layers, and how it reads images. Takes Keras's arguments."""
        self.policy.summary(*args, **kwargs)
        for note in image_notes(self.policy.encoder, self.policy.spec.observation):
            (kwargs.get("print_fn") or print)(note)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            "An agent has no supervised inputs and targets. Use `act` to get actions, and `fit`, "
            "`collect` and `evaluate` with an env."
        )

    __call__ = call = predict = predict_on_batch = test_on_batch = _refuse
    train_on_batch: Callable[..., Logs] = _refuse

    def add_loss(self, loss: Any) -> NoReturn:
        """Is refused. A layer's own `add_loss` works."""
        raise TypeError(f"An agent has no `add_loss`, though its layers do. {OWN_LOSS}")

    def _run_own_iteration(self, *arguments: Any) -> Any:
        return self.run_iteration(*arguments)

    def _make_state(self) -> None:
        """Makes whatever a base class keeps besides the networks."""

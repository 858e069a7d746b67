"""What every agent is: a Keras model with an RL `fit`, which acts, saves and exports."""

import abc
import os
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn

import keras

from agents_tk.algorithms import compiling, tuning
from agents_tk.algorithms.storage import StoredModel
from agents_tk.buffers.replay import ReplayBuffer
from agents_tk.core.coefficients import Coefficients
from agents_tk.core.replicas import Replicas
from agents_tk.core.rules import COUNT, SEED
from agents_tk.core.specs import EnvSpec
from agents_tk.core.types import Logs, Nest, Rollout, Seed, Tensor
from agents_tk.envs.source import EnvLike, EnvSource
from agents_tk.networks import intrinsic
from agents_tk.networks.inspection import obstacle_to_xla
from agents_tk.networks.user_layers import require_apart
from agents_tk.policies.actions import require_servable
from agents_tk.policies.base import Policy, seeded_actor
from agents_tk.settings.shared import Settings
from agents_tk.training import evaluation, loop
from agents_tk.training.consent import Consent
from agents_tk.training.continuity import Continuity
from agents_tk.training.progress import Verbosity
from exporters import PolicySaver
from exporters.formats.wrapper_stack import WrapperStack
from exporters.runtime.acting import Actor
from exporters.runtime.internals import outside_any_scope


class Agent(StoredModel, abc.ABC):
    """An algorithm is a subclass with a `policy` and a `learn`. It never sees an env.

    A subclass's constructor calls this one, makes every variable, and then calls `_finish`.

    Attributes:
        spec: The `EnvSpec` that the agent was made for.
        env_name: The id or class of the env that it last trained on, or was made for.
        seed: The seed of its weights and of all its training.
        settings: Its hyperparameters.
        env_steps: A variable that counts all the env steps it has trained on.
    """

    settings_class: ClassVar[type[Settings]]
    log_names: tuple[str, ...]
    # Whether it may learn from an older policy's rollouts, so that workers need not wait.
    tolerates_lag: ClassVar[bool] = False
    # Whether it moves for both players of a game, and so needs no opponent.
    plays_both_sides = False
    policy: Policy
    env_name: str | None

    def __init__(
        self,
        env: EnvLike | EnvSpec,
        seed: int | None,
        arguments: dict[str, Any],
        user_layers: Mapping[str, Any],
    ) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"agents-tk needs Keras's TensorFlow back end, not {keras.backend.backend()!r}. "
                "Set KERAS_BACKEND=tensorflow."
            )
        super().__init__(name=arguments.pop("name", type(self).__name__.lower()))
        self.settings = self.settings_class.from_arguments(arguments, list(user_layers))
        require_apart(user_layers)
        self.replicas = Replicas()
        seed = secrets.randbelow(2**31) if seed is None else SEED.check("seed", seed)
        self.seed = self.replicas.poll(seed)[0]
        if isinstance(env, EnvSpec):
            self.spec, self.env_name, self._first_wrappers = env, None, WrapperStack()
        else:
            with EnvSource(env) as source:
                self.spec, self.env_name = source.spec, source.name
                self._first_wrappers = source.wrappers
        require_servable(self.spec, type(self).__name__, self.settings.actions)
        # int64, because TensorFlow keeps int32 variables on the host.
        self.iterations = self.add_weight((), "zeros", "int64", trainable=False, name="iterations")
        self.env_steps = self.add_weight((), "zeros", "int64", trainable=False, name="env_steps")
        self.coefficients = Coefficients(self.settings, self.env_steps.value)
        self.continuity = Continuity()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__doc__ and cls.__doc__.rstrip().endswith("Settings:"):
            cls.__doc__ = cls.__doc__.rstrip(" ") + cls.settings_class.describe()

    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get("_is_finished"):
            tuning.refuse_assignment(self, name)
        super().__setattr__(name, value)

    def _finish(self) -> None:
        if self._first_wrappers.wrappers:  # A Distiller's policy is its student's, and has its own.
            self.enter(self._first_wrappers)
        self.intrinsic = None
        if kind := self.settings.intrinsic_reward:
            self.intrinsic = intrinsic.KINDS[kind](self.spec, self.settings, self.seed)
        self.built = True
        self.compile()
        self.follow_settings()
        self._is_finished = True

    @abc.abstractmethod
    def learn(self, rollout: Rollout, seed: Seed) -> tuple[Tensor, Logs]:
        """Learns from a rollout. Returns the number of updates, and their summed logs."""

    @abc.abstractmethod
    def prepare(self, num_envs: int) -> int:
        """Gets ready for this many envs, or raises if it cannot. Returns the rollout length."""

    def env_steps_per_execution(self) -> int:
        """Returns enough work to hide the cost of a call, and little enough to feel live."""
        return 16_384

    def replay_buffer(self, num_envs: int | None = None) -> ReplayBuffer | None:
        """Returns the buffer, if there is one. It is regrouped for another number of envs."""
        return None

    def enter(self, wrappers: WrapperStack) -> None:
        """Notes the wrappers that it is about to train under. Like ones keep their statistics."""
        self.policy.wrappers = wrappers.carrying(self.policy.wrappers)

    def confirm_room(self) -> None:
        """Raises if the steps so far show that training will run out of memory."""

    def follow_settings(self, changed: Collection[str] = ()) -> None:
        """Updates the weights that follow a schedule, or one of the `changed` settings."""
        self.policy.follow_schedule(self.env_steps.value, self.coefficients)
        self._follow_learning_rate(changed)

    def follow_changes(self) -> None:
        """Takes up any layers that have been frozen or thawed, and any change to a compiled env."""
        if tuple(map(id, self.trainable_variables)) != self._trained:
            self.compile(**self._compile_options())
        self.continuity.doubt_env()

    def learning_rates(self) -> list[float]:
        """Returns the present rate of the optimizer, or of each that it is made of."""
        rates = (owner.learning_rate for owner in tuning.rate_owners(self.optimizer))
        return [float(keras.ops.convert_to_numpy(rate)) for rate in rates]

    def set_learning_rates(self, rates: Sequence[float]) -> None:
        """Takes such a list. An optimizer with a schedule of its own keeps to that."""
        for owner, rate in zip(tuning.rate_owners(self.optimizer), rates, strict=False):
            if isinstance(owner.learning_rate, keras.Variable):
                owner.learning_rate.assign(rate)

    def restart_notes(self) -> list[str]:
        """Says what a run that continues has lost, apart from its envs."""
        return []

    def compile(
        self,
        optimizer: keras.optimizers.Optimizer | str | None = None,
        *,
        run_eagerly: bool = False,
        jit_compile: bool | Literal["auto"] = "auto",
        steps_per_execution: int | Literal["auto"] = "auto",
    ) -> None:
        """Configures training. This is optional, as a new agent is already compiled.

        Args:
            optimizer: Any Keras optimizer. None keeps the present one, which at first is Adam.
            run_eagerly: Runs each op from Python, for debugging.
            jit_compile: Whether to use XLA. "auto" does, unless a layer cannot. With convolutions
                on a CPU, or images in host memory, it compiles each update but not the loops.
            steps_per_execution: Iterations between two calls of the batch hooks. It does not
                change the result.
        """
        if steps_per_execution != "auto":
            steps_per_execution = COUNT.check("steps_per_execution", steps_per_execution)
        if jit_compile not in (True, False, "auto"):
            raise ValueError(f'`jit_compile` must be a bool or "auto". Received: {jit_compile!r}')
        with self.replicas.scope():
            optimizer = self._optimizer_for(optimizer)
            xla = compiling.choose(self, run_eagerly, jit_compile, self._obstacle_to_xla_loops())
            whole = xla.is_used and not self.replicas.strategy
            super().compile(optimizer, run_eagerly=run_eagerly, jit_compile=whole)
            # Callbacks read and restore the optimizer's variables before the first update.
            if not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)
        if whole and not self.jit_compile:
            xla = compiling.REFUSED_BY_KERAS
        self._xla = xla
        self.jit_compile: bool = xla.is_used and not xla.updates_alone
        self.steps_per_execution = steps_per_execution
        self._jit_compile_choice = jit_compile
        if callable(self.settings.learning_rate):
            self.follow_settings()
        self._forget_traces()

    def list_parameters(self) -> dict[str, dict[str, Any]]:
        """Returns each setting's `value`, `type`, `range`, `meaning` and `class`, by its name.

        The class says what a change needs: "hot" nothing, "recompile" a new trace, and "rebuild" a
        new agent. "immutable" ones cannot change.
        """
        return tuning.describe(self)

    def set_parameter(self, name: str, value: Any) -> None:
        """Changes a setting from the next iteration on. A number takes the place of a schedule.

        Call it between calls of `fit`, or from a callback. Unless the setting is hot, training
        compiles again. From another thread, use a `TrainingSession`.
        """
        tuning.change(self, {name: value})

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        """Loads a `.weights.h5` or `.keras` file. Takes Keras's arguments.

        The optimizer's state and the counts of steps come with the weights. The agent keeps its
        own settings, and so its learning rate.
        """
        kept, rates, epochs = self.continuity, self.learning_rates(), self.continuity.epochs
        try:
            self._load_as_saved(*args, **kwargs)
        finally:
            kept.loaded_rates, kept.epochs = self.learning_rates(), max(kept.epochs, epochs)
            self.set_learning_rates(rates)
        # SAC's temperature is a weight. Unless it is learnt, it is also a setting.
        is_fixed = not getattr(self.settings, "learn_temperature", True)
        self.follow_settings(["temperature"] * is_fixed)

    def fit(
        self,
        env: EnvLike,
        steps: int,
        *,
        epochs: int | None = None,
        num_envs: int | None = None,
        validation_env: EnvLike | None = None,
        validation_episodes: int = evaluation.DEFAULT_EPISODES,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        verbose: Verbosity = "auto",
        initial_step: int = 0,
        aggregation: Literal["mean", "last"] = "mean",
        workers: int = 0,
        ray_address: str | None = None,
        max_lag: int = 4,
    ) -> keras.callbacks.History:
        """Trains. A second call continues the first.

        Args:
            env: A Gymnasium id, a `gymnasium.Env`, a `VectorEnv`, a `TensorEnv`, a TF-Agents
                `PyEnvironment`, or a function that makes one. An id with a compiled twin uses that.
                Or `Simulators`, or an address: `tcp://...`, `shm://...` or `godot://...`.
            steps: Env steps to take, over all envs, rounded up to whole iterations.
            epochs: How many periods to cut them into. Each ends with validation, logging and the
                callbacks' epoch hooks. The default is 10, or one an iteration if that is fewer.
            num_envs: How many envs run side by side. The default is that of the call before, or
                16. But an `Env` instance is one env, and a `VectorEnv` has its own number.
            validation_env: An env on which the greedy policy is scored after each epoch, as
                `val_episode_return` and `val_episode_length`.
            validation_episodes: How many episodes that score averages.
            callbacks: Keras callbacks.
            verbose: 0 is silent, 1 draws a bar, and 2 prints a line an epoch. "auto" is 1 in a
                terminal or a notebook, and 2 elsewhere.
            initial_step: How many of `steps` were taken before, by a call that was cut short.
            aggregation: Whether the losses in the logs are means over the epoch so far, or over
                its last iteration.
            workers: How many Ray actors share out the envs. With 0 they run in this process.
            ray_address: The Ray cluster for them. None: a private one on this machine.
            max_lag: How many versions old a worker's rollout may be. PPO and PQN take only fresh.

        Returns:
            A Keras `History`, with the logs of each epoch.
        """
        self.follow_changes()
        options = loop.Options(
            epochs, num_envs, validation_env, validation_episodes, callbacks, verbose, initial_step,
            aggregation, workers, ray_address, max_lag,
        )  # fmt: skip
        with outside_any_scope():
            return loop.fit(self, env, steps, options)

    def timings(self) -> dict[str, Any]:
        """Returns the seconds that `fit` has spent on each kind of work, and a GPU's memory.

        To split a fused program's time, the first call compiles its collecting alone.
        """
        self.continuity.measure_collecting()
        return self.continuity.timings.report()

    def compile_report(self) -> dict[str, Any]:
        """Says what is compiled, why anything has fallen back, and how long starting up took."""
        return compiling.report(self, self._xla)

    def evaluate(self, env: EnvLike, **options: Any) -> dict[str, float]:
        """Plays episodes, and returns their mean `episode_return` and `episode_length`.

        The options are those of `agents_tk.evaluate`: `episodes=20`, `greedy=True`, `seed=0`,
        `max_episode_steps=None`, `verbose="auto"` and `record=None`.
        """
        return evaluation.evaluate(self, env, **options)

    def act(
        self, observation: Any, state: Any = None, action_mask: Any = None, greedy: bool = True
    ) -> tuple[Nest, Nest]:
        return self._actor.act(self.policy.without_hidden(observation), state, action_mask, greedy)

    act.__doc__ = Actor.act.__doc__

    def export(
        self,
        base: str | os.PathLike[str],
        *,
        allow_changes: bool = False,
        wrappers_applied: bool = False,
    ) -> str:
        """Writes the policy as the next numbered SavedModel under `base`, and returns its path.

        Of a strategy's processes only the chief writes, and the others return "".

        Args:
            base: A local folder, which a server may be polling.
            allow_changes: Whether it may take or give other things than the newest version does.
            wrappers_applied: Says that the serving side applies those of the env's wrappers that
                an export cannot hold.
        """
        return self._export(base, {}, Consent(allow_changes, wrappers_applied))

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Prints the policy's layers, and how it reads images. Takes Keras's arguments."""
        self.policy.summary(*args, **kwargs)
        for note in self.policy.image_notes():
            (kwargs.get("print_fn") or print)(note)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            "An agent has no supervised inputs and targets. Use `act` to get actions, and `fit` "
            "and `evaluate` with an env."
        )

    __call__ = call = predict = predict_on_batch = train_on_batch = test_on_batch = _refuse

    def _follow_learning_rate(self, changed: Collection[str]) -> None:
        if "learning_rate" in changed or callable(self.settings.learning_rate):
            for optimizer in tuning.rate_owners(self.optimizer):
                optimizer.learning_rate.assign(self.coefficients["learning_rate"])

    def _make_saver(self, consent: Consent, policy: Any = None) -> PolicySaver:
        return PolicySaver(
            policy or self.policy,
            train_step=self.optimizer.iterations,
            metadata={"env_steps": self.env_steps},
            wrappers_applied=consent.wrappers_applied,
        )

    def _export(
        self, base: str | os.PathLike[str], notes: Logs, consent: Consent, policy: Any = None
    ) -> str:
        self._require_update()
        if not self.replicas.is_chief:
            return ""
        record = {"agent": type(self).__name__, "env": self.env_name, "seed": self.seed}
        record["env_steps"] = int(self.env_steps.numpy())
        if not record["env_steps"] and self.policy.is_untrained:
            record["is_untrained"] = True
        with outside_any_scope():
            saver = self._make_saver(consent, policy)
            return saver.export(base, record | notes, allow_changes=consent.allow_changes)

    def _require_update(self) -> None:
        """Raises if training has ended, or still is, inside a warm-up."""

    def _as_update(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles one update by itself, if that pays and the loops around it are not compiled."""
        return function if self.replicas.strategy else self._xla.alone(function)

    def _on_replicas(self, function: Callable[..., Any], data: Any, *more: Tensor) -> Any:
        """Runs the pure part of an update, as `Replicas.average` does."""
        if not self.replicas.strategy:
            return function(data, None, *more)
        return self.replicas.average(self._xla.alone(function), data, *more)

    def _load_as_saved(self, *args: Any, **kwargs: Any) -> None:
        super().load_weights(*args, **kwargs)
        # Some layers, such as `Normalization`, are traced with a snapshot of their weights.
        self._forget_traces()

    def _forget_traces(self) -> None:
        with outside_any_scope():
            self._actor = seeded_actor(self.policy, self.seed)
        self.continuity.forget_program(self)

    def _optimizer_for(self, given: Any) -> keras.optimizers.Optimizer:
        if given is None and not self.compiled:
            given = keras.optimizers.Adam(float(self.coefficients["learning_rate"]), epsilon=1e-5)
        optimizer = keras.optimizers.get(self.optimizer if given is None else given)
        trained = tuple(map(id, self.trainable_variables))
        if self.compiled and optimizer is self.optimizer and trained != self._trained:
            # Layers were frozen or thawed, and an optimizer serves one set of variables for good.
            optimizer = type(optimizer).from_config(optimizer.get_config())
        if callable(self.settings.learning_rate) and tuning.has_own_schedule(optimizer):
            raise ValueError(
                "The agent's `learning_rate` is a schedule, and so is the optimizer's. Drop one."
            )
        compiling.require_mirrored(self, optimizer)
        self._trained: tuple[int, ...] = trained
        return optimizer

    def _obstacle_to_xla_loops(self) -> str | None:
        return compiling.obstacle_to_loops(self)

    def _obstacle_to_xla(self) -> str | None:
        return obstacle_to_xla(self)

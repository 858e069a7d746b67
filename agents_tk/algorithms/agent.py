"""What every agent is: a Keras model that is made for an env, and has an RL `fit`."""

import abc
import inspect
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn, Self

import keras

from agents_tk.algorithms import presets
from agents_tk.algorithms.compiling import OWN_LOSS
from agents_tk.algorithms.stepping import SteppingModel
from agents_tk.algorithms.storage import USERS_PACKAGE
from agents_tk.core import xla_start
from agents_tk.core.annealing import FitSpan
from agents_tk.core.coefficients import Coefficients
from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.logs import LogVector
from agents_tk.core.other_names import ENV_FIRST, USE_FIT, with_hints
from agents_tk.core.randomness import RootSeed
from agents_tk.core.replicas import Replicas
from agents_tk.core.rules import SEED
from agents_tk.core.specs import EnvSpec
from agents_tk.core.types import Logs
from agents_tk.datasets.dataset import Dataset
from agents_tk.envs.options import Options, as_trained, with_options
from agents_tk.envs.source import EnvLike, EnvSource
from agents_tk.networks import intrinsic
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.networks.user_layers import require_apart
from agents_tk.policies.actions import require_servable
from agents_tk.policies.exportable import ExportablePolicy
from agents_tk.settings.shared import AgentSettings
from agents_tk.training import evaluation, loop
from agents_tk.training.own_loop import OwnLoop
from agents_tk.training.progress import Verbosity
from agents_tk.training.state import TrainState
from agents_tk.training.trainer import Trainer
from exporters.formats.wrapper_stack import WrapperStack
from exporters.runtime.internals import outside_any_scope

# Keras's `fit` calls these, and an agent's never would.
_NEVER_CALLED = "train_step", "test_step", "compute_loss", "compute_metrics"


class Agent(SteppingModel):
    """The base class of all agents: a Keras model that learns by playing an env.

    You make one of its subclasses, such as `PPO` or `DQN`. Train it with `fit`, ask it for
    actions with `act`, and write a model to serve with `export`. An agent has no supervised
    inputs and targets, so calling it, or its `predict`, is an error. To write a new algorithm,
    subclass one of the classes in `atk.algorithms`.

    Args:
        env: The env whose observation and action spaces the agent is made for. It may be anything
            that `fit` takes, or an `EnvSpec`. The agent does not keep the env itself.
        seed: The seed of the initial weights and of all randomness in training. With None, the
            agent picks a seed at random.
        env_options: Keyword arguments for making the env, if `env` is an id or a function.
        **arguments: The agent's settings (its hyperparameters), and any Keras models of your own,
            such as `encoder`. Each agent lists those that it takes.

    Attributes:
        settings: The hyperparameters, as in `agent.settings.discount`. Change them with
            `set_parameter`. Inside an algorithm's `loss`, those that can change with no
            recompiling (the hot ones) are tensors.
        seed: The seed that was given or picked.
        spec: The `EnvSpec` of the observations and actions that the agent was made for.
        env_steps: A variable that counts all the env steps that the agent has trained on.
        env_name: The id or class of the env that the agent last trained on, or was made for.
        env_options: That env's options. `fit`, `collect` and `evaluate` use them by default.
        planned_steps: For an agent from `from_preset`, the number of env steps to train for.
        policy: The Keras model that chooses actions. It is the part that is exported.
        layer_maker: For a new algorithm, makes layers whose initial weights follow from the seed.

    Example:
        >>> agent = atk.PPO("CartPole-v1", seed=0, discount=0.98)
        >>> isinstance(agent, atk.Agent), isinstance(agent, keras.Model)
        (True, True)
        >>> agent.env_name, agent.spec.observation.shape, agent.settings.discount
        ('CartPole-v1', (4,), 0.98)
    """

    Settings: ClassVar[type[AgentSettings]] = AgentSettings
    # The constructor's arguments that are Keras models.
    network_names: ClassVar[tuple[str, ...]] = ("encoder", "network")

    @with_hints(ENV_FIRST)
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
        if "learn" in vars(cls):  # In Stable-Baselines3, that is the call which trains.
            cls.learn = with_hints(USE_FIT)(cls.learn)  # type: ignore[method-assign]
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
        """Makes an agent with tuned settings for a well-known env, as `agents-tk train` does.

        An env that has no preset gets the default settings.

        Args:
            env: The env's id, such as `"CartPole-v1"`.
            steps: How many env steps you will train for, over all calls of `fit`. An annealed
                learning rate reaches 0 after that many. With None, the preset gives the number.
            **arguments: Any arguments of the constructor, and `num_envs`. They override the preset.

        Returns:
            A new agent. Its `planned_steps` is the number of steps to pass to `fit`.

        Example:
            >>> agent = atk.PPO.from_preset("Pendulum-v1", seed=0)
            >>> agent.planned_steps, agent.settings.discount
            (300000, 0.95)
        """
        return presets.make_agent(cls, env, steps, arguments)

    @abc.abstractmethod
    def make_policy(self) -> ExportablePolicy:
        """Builds the policy. A new algorithm overrides this method, and the constructor calls it.

        It can use `self.spec`, `self.settings`, `self.layer_maker` and `self.user_networks()`.

        Returns:
            A policy, such as an `atk.algorithms.ActorCritic` or an `atk.algorithms.QPolicy`.
        """

    def make_networks(self) -> None:
        """Builds any layers that only training needs, such as critics. They are not exported.

        A new algorithm may override this method, which runs after `make_policy`. Assign each
        layer to an attribute of `self`, and call the layer once so that it has its weights.
        """

    @with_hints()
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
        """Trains the agent on an env or a dataset. A second call continues the first.

        Training runs in iterations. In each iteration the agent takes a few steps in every env,
        which make a rollout, and then learns. An epoch is a group of iterations. It ends with
        validation, logging and the callbacks' epoch hooks.

        Args:
            env: A Gymnasium id, a `gymnasium.Env`, a `VectorEnv`, a `TensorEnv`, a TF-Agents
                `PyEnvironment`, or a function that makes one of those. If the id has a built-in
                compiled version, that version is used. It may also be a `Dataset`, `Simulators`,
                or an address for simulators that begins with `tcp://`, `shm://` or `godot://`.
            steps: How many env steps to take in this call, summed over all envs. For a dataset,
                how many rows to draw. It is rounded up to whole iterations.
            epochs: How many epochs to divide the steps into. The default is 10, or the number of
                iterations if that is smaller.
            num_envs: How many copies of the env run side by side. The default is the number in
                the previous call, or 16. An `Env` instance is always one env, and a `VectorEnv`
                has its own number.
            env_options: Keyword arguments for making the envs. The default is the agent's own.
            info_keys: Keys of the env's `info` dict to log, each with the way to summarise it over
                an episode: `"sum"`, `"mean"`, `"max"` or `"last"`. For example, `{"cost": "sum"}`
                logs `info/cost`.
            validation_env: An env on which the greedy policy is scored after each epoch. The logs
                then have `val_episode_return` and `val_episode_length`. If it is a dataset, the
                return is estimated from its rows.
            validation_episodes: How many episodes each validation plays.
            callbacks: A list of Keras callbacks, or of those in `atk.callbacks`.
            verbose: 0 is silent, 1 draws a progress bar, and 2 prints one line for each epoch.
                `"auto"` is 1 in a terminal or a notebook, and 2 elsewhere.
            initial_step: To finish a call that was interrupted, how many of `steps` it had taken.
            aggregation: Whether a logged loss is the `"mean"` over the epoch so far, or the mean
                over only the `"last"` iteration.
            processes: How many processes share the Python envs, counting this one. `"auto"` uses
                several for the id of an installed env, if a trial shows that to be faster.
            workers: How many Ray workers share the envs. With 0, Ray is not used.
            ray_address: The Ray cluster for the workers. With None, a private cluster is started
                on this machine.
            max_lag: How many versions of the policy a worker's rollout may be behind the agent.
                PPO and PQN learn only from rollouts of the newest version.

        Returns:
            A `keras.callbacks.History`. Its `history` has a list for each log, such as
            `episode_return`, with one value for each epoch.

        Raises:
            FloatingPointError: Training has diverged, and the loss is NaN.

        Example:
            >>> agent = atk.PPO("CartPole-v1", seed=0)
            >>> history = agent.fit("CartPole-v1", steps=4096, epochs=2, verbose=0)
            >>> history.history["env_steps"]
            [2048.0, 4096.0]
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

    def timings(self) -> dict[str, Any]:
        """Reports how many seconds `fit` has spent on each kind of work.

        Returns:
            A dict of seconds, with the keys `collecting`, `learning`, `fused`, `compiling`,
            `paused` and `host` (callbacks, validation and saving). With a compiled env, collecting
            and learning are one program: its time is `fused`, and those two are None. On a GPU,
            `device_bytes` and `peak_device_bytes` give the memory in use.
        """
        return self.trainer.timings.report()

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

    def _make_state(self) -> None:
        """Makes whatever a base class keeps besides the networks."""

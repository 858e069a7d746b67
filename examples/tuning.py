"""Optuna tunes PPO, and drops a poor trial early through an ordinary Keras callback."""

import keras
import optuna

import agents_tk as atk

ENV = "CartPole-v1"


class Prune(keras.callbacks.Callback):
    def __init__(self, trial):
        super().__init__()
        self.trial = trial

    def on_epoch_end(self, epoch, logs):
        self.trial.report(logs["val_episode_return"], epoch)
        if self.trial.should_prune():
            raise optuna.TrialPruned


def objective(trial):
    agent = atk.PPO(
        ENV,
        seed=trial.number,
        learning_rate=trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
        update_epochs=trial.suggest_int("update_epochs", 2, 10),
    )
    # Each trial is short, and TensorFlow would keep each one's XLA program until the process ends.
    agent.compile(jit_compile=False)
    history = agent.fit(
        ENV, 16_000, epochs=2, validation_env=ENV, callbacks=[Prune(trial)], verbose=0
    )
    return history.history["val_episode_return"][-1]


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
)
study.optimize(objective, n_trials=3)
print(f"{study.best_params}: mean return {study.best_value:.1f}")

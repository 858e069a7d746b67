"""What an algorithm is written with: base classes, settings, batches and policies."""

from agents_tk.algorithms.learning import Batch
from agents_tk.algorithms.off_policy import OffPolicy, Update
from agents_tk.algorithms.on_policy import OnPolicy, Trajectory
from agents_tk.algorithms.policy_gradient import PolicyGradient
from agents_tk.algorithms.replay import Replay
from agents_tk.algorithms.twin_critics import TwinCritic
from agents_tk.buffers.replay import Sample
from agents_tk.core.rules import setting
from agents_tk.core.types import Logs, Nest, Rollout, Seed, Tensor, TimeStep, Transition
from agents_tk.networks.critics import Critics
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.networks.reward_scaling import RewardOffset, RewardUnit
from agents_tk.networks.target import TargetWeights
from agents_tk.policies.actor_critic import ActorCritic
from agents_tk.policies.bounded import DeterministicPolicy, SquashedGaussianPolicy
from agents_tk.policies.q_policy import QPolicy
from agents_tk.settings.on_policy import OnPolicySettings, PolicyGradientSettings
from agents_tk.settings.replay import EpsilonGreedySettings, OffPolicySettings, TwinCriticSettings

__all__ = [
    "ActorCritic",
    "Batch",
    "Critics",
    "DeterministicPolicy",
    "EpsilonGreedySettings",
    "LayerMaker",
    "Logs",
    "Nest",
    "OffPolicy",
    "OffPolicySettings",
    "OnPolicy",
    "OnPolicySettings",
    "PolicyGradient",
    "PolicyGradientSettings",
    "QPolicy",
    "Replay",
    "RewardOffset",
    "RewardUnit",
    "Rollout",
    "Sample",
    "Seed",
    "SquashedGaussianPolicy",
    "TargetWeights",
    "Tensor",
    "TimeStep",
    "Trajectory",
    "Transition",
    "TwinCritic",
    "TwinCriticSettings",
    "Update",
    "setting",
]

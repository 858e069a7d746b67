"""Every hyperparameter, once: its type, default, meaning and range.

Constructors, saved configs and command-line flags all read these classes, so this package must not
import TensorFlow.
"""

from agents_tk.settings.dreamer import DreamerSettings
from agents_tk.settings.logs import IQLSettings, LinearBanditSettings, NeuralBanditSettings
from agents_tk.settings.on_policy import AlphaZeroSettings, IMPALASettings, PPOSettings
from agents_tk.settings.replay import DQNSettings, PQNSettings, SACSettings, TD3Settings
from agents_tk.settings.shared import AgentSettings

AGENT_SETTINGS: dict[str, type[AgentSettings]] = {
    "ppo": PPOSettings,
    "dqn": DQNSettings,
    "pqn": PQNSettings,
    "sac": SACSettings,
    "td3": TD3Settings,
    "impala": IMPALASettings,
    "alphazero": AlphaZeroSettings,
    "dreamer": DreamerSettings,
    "iql": IQLSettings,
    "linear-bandit": LinearBanditSettings,
    "neural-bandit": NeuralBanditSettings,
}
CLASS_NAMES = {key: x.__name__.removesuffix("Settings") for key, x in AGENT_SETTINGS.items()}

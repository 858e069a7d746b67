"""Models of what an agent sees: the parts of Dreamer (Hafner et al. 2023), and a β-VAE."""

from agents_tk.world_models.beta_vae import BetaVAE
from agents_tk.world_models.block_gru import BlockGRUCell
from agents_tk.world_models.rssm import RSSM
from agents_tk.world_models.scales import ReturnScale, TwoHotHead, symexp, symlog

__all__ = ["RSSM", "BetaVAE", "BlockGRUCell", "ReturnScale", "TwoHotHead", "symexp", "symlog"]

from torchmc._smc.assimilation import smc2
from torchmc._smc.importance import importance_sample
from torchmc._smc.tempering import smc

__all__ = ["importance_sample", "smc", "smc2"]

from torchmc._targets.blackbox import BlackBox
from torchmc._targets.target import Target

__all__ = ["BlackBox", "Target"]

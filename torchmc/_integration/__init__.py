from torchmc._integration.integrate import Integral, integrate
from torchmc._integration.rejection import RejectionDraws, rejection_sample

__all__ = ["Integral", "RejectionDraws", "integrate", "rejection_sample"]

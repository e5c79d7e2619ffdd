"""Where climbs have ended."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Peak:
    """A local maximum, or a place where a climb has stalled.

    Attributes:
        factor: `[D, D]`, a square root of the covariance there.
        hits: How many climbs ended here.
        flat: `[D]` bool, the coordinates that the likelihood ignores there; None until tested.
    """

    point: Tensor
    value: float
    factor: Tensor
    hits: int = 1
    flat: Tensor | None = None

    @property
    def log_mass(self) -> float:
        return self.value + torch.linalg.slogdet(self.factor)[1].item()

"""Link functions: the probability F(z) of a label, given z = label * latent."""

import math
from abc import ABC, abstractmethod

import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional

from torchmc.gp._float64 import Float64Module

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Link(Float64Module, ABC):
    """F(z) = sum_k weight_k Phi(z / scale_k), whose Gaussian averages have a closed form."""

    variances: Tensor
    log_weights: Tensor

    def __init__(self, scales: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("variances", scales.square(), persistent=False)
        self.register_buffer("log_weights", (weights / weights.sum()).log(), persistent=False)

    @abstractmethod
    def log_prob(self, latent: Tensor) -> Tensor:
        """log F, exactly."""

    @abstractmethod
    def derivatives(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """The first derivative of log F, and minus the second."""

    def average(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """log E[F] under N(mean, variance), its first derivative in `mean` and minus its second."""
        gain = (variance[..., None] + self.variances).rsqrt()
        z = mean[..., None] * gain
        log_mass = (self.log_weights + torch.special.log_ndtr(z)).logsumexp(-1)
        log_parts = self.log_weights - z.square() / 2 - _LOG_ROOT_TWO_PI
        parts = (log_parts - log_mass[..., None]).exp() * gain
        slope = parts.sum(-1)
        return log_mass, slope, slope.square() + (parts * z * gain).sum(-1)


class Probit(Link):
    """The normal distribution function."""

    def __init__(self) -> None:
        one = torch.ones(1, dtype=torch.float64)
        super().__init__(one, one)

    def log_prob(self, latent: Tensor) -> Tensor:
        return torch.special.log_ndtr(latent)

    def derivatives(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        slope = math.sqrt(2 / math.pi) / torch.special.erfcx(-latent / math.sqrt(2))
        return slope, slope * (slope + latent)


class Logit(Link):
    """The logistic function.

    A logistic variable is a normal one times twice a Kolmogorov variable, which is integrated out
    on a logarithmic grid. Gauss-Hermite quadrature over the latent would lose accuracy as its
    variance grows; this does not.
    """

    def __init__(self) -> None:
        grid = torch.logspace(math.log10(0.27), math.log10(4.5), 20, dtype=torch.float64)
        super().__init__(2 * grid, grid * torch.from_numpy(stats.kstwobign.pdf(grid.numpy())))

    def log_prob(self, latent: Tensor) -> Tensor:
        return functional.logsigmoid(latent)

    def derivatives(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        slope = torch.sigmoid(-latent)
        return slope, slope * (1 - slope)


LINKS: dict[str, type[Logit | Probit]] = {"logit": Logit, "probit": Probit}

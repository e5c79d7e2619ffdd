"""The law of one subject of a hierarchy, given the population.

In each basin the subject's likelihood is taken as Gaussian. Times the prior that the population
gives it, that is a Gaussian which narrows and moves as the funnel does. So the subject's place in
it is free of the funnel (partial non-centring: Papaspiliopoulos, Roberts and Sköld, 2007), and a
small mixture for that place mends what is not Gaussian.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from torchmc._core.linalg import try_cholesky
from torchmc._core.weights import flatten_to_size
from torchmc._engine.mixture import Mixture, fit_mixture, gaussians

_MOST_COMPONENTS = 6
# A noise level may change the likelihood's curvature by so many nats from its usual size.
_MOST_GAIN = 6.0
# A basin is fitted to its draws with weights flattened until they are worth this many. With too few
# for that, it gets some about its seed, at this many prior sds.
_FEWEST_DRAWS, _ABOUT_SEED = 10, 0.01


class Given(NamedTuple):
    """What N populations say of a subject.

    Attributes:
        terms: `[N, T + 1]`, the population's columns, standardised, and then a one.
        centre: `[N, K]`, of the subject's prior.
        scale: `[N, K]`.
        power: `[N, 1]`, to which the likelihood is raised.
    """

    terms: Tensor
    centre: Tensor
    scale: Tensor
    power: Tensor

    def take(self, rows: Tensor) -> "Given":
        return Given(*(part[rows] for part in self))


class _Tailed(Mixture):
    """A mixture with degrees of freedom of one's choice."""

    freedom: float

    @property
    def dof(self) -> float:
        return self.freedom


class Basin(NamedTuple):
    """Where the log likelihood has the slope `exp(terms @ gain) * (terms @ pull - x @ curvature)`.

    Attributes:
        curvature: `[K, K]`.
        pull: `[T + 1, K]`.
        gain: `[T + 1, 1]`.
        moments: `[2, K]`, the mean and the variance of x there.
        latent: The law of x, whitened by its Gaussian.
        dof: The least degrees of freedom of that law. Heavy tails cost draws for each subject.
    """

    curvature: Tensor
    pull: Tensor
    gain: Tensor
    moments: Tensor
    latent: Mixture
    dof: float

    @property
    def _law(self) -> Mixture:
        law = _Tailed(*self.latent)
        law.freedom = max(self.dof, self.latent.dof)
        return law

    def _whitening(self, given: Given) -> tuple[Tensor, Tensor]:
        """The root and the shift of the map `x -> (x - centre) @ root - shift`."""
        gains = given.power * _gains(given.terms, self.gain)
        root = try_cholesky(gains[..., None] * self.curvature + given.scale.pow(-2).diag_embed())[0]
        slope = gains * (given.terms @ self.pull - given.centre @ self.curvature)
        return root, torch.linalg.solve_triangular(root, slope[..., None], upper=False)[..., 0]

    def latents(self, values: Tensor, given: Given) -> tuple[Tensor, Tensor]:
        """`[N, K]`, and the log Jacobian `[N]`."""
        root, shift = self._whitening(given)
        latents = ((values - given.centre)[..., None] * root).sum(1) - shift
        return latents, root.diagonal(0, 1, 2).log().sum(1)

    def log_prob(self, values: Tensor, given: Given) -> Tensor:
        latents, log_jacobian = self.latents(values, given)
        return self._law.log_prob(latents) + log_jacobian

    def sample(self, given: Given) -> Tensor:
        root, shift = self._whitening(given)
        wanted = (self._law.sample(len(shift)) + shift)[..., None]
        return given.centre + torch.linalg.solve_triangular(root.mT, wanted, upper=True)[..., 0]

    def log_mass(self, given: Given) -> Tensor:
        """`[N]`, up to a constant: how much of the subject's prior lies here."""
        variance = given.scale.square() + self.moments[1]
        return -((self.moments[0] - given.centre).square() / variance + variance.log()).sum(1) / 2


class Subject(NamedTuple):
    """A mixture of J basins and of the subject's prior, which may show another.

    Attributes:
        places: `[K]`, among the hierarchy's columns.
        seeds: `[J, K]`. A value belongs to the basin of the nearest.
        log_weights: `[J]`.
        spare: The share that the basins and the prior get evenly.
    """

    places: Tensor
    seeds: Tensor
    basins: list[Basin]
    log_weights: Tensor
    spare: float

    def owners(self, values: Tensor) -> Tensor:
        return (values[:, None] - self.seeds).square().sum(2).argmin(1)

    def _shares(self, given: Given) -> Tensor:
        """`[N, J]`."""
        masses = torch.stack([basin.log_mass(given) for basin in self.basins], 1)
        return (masses + self.log_weights).softmax(1).nan_to_num(1 / len(self.basins))

    def _chances(self, given: Given) -> Tensor:
        """`[N, J + 1]`, with the prior's last."""
        shares = pad(self._shares(given), (0, 1))
        return (1 - self.spare) * shares + self.spare / shares.shape[1]

    def sample(self, given: Given) -> Tensor:
        chosen = torch.multinomial(self._chances(given), 1)[:, 0]
        values = given.centre + given.scale * standard(given.centre[0]).sample(len(chosen))
        for index, basin in enumerate(self.basins):
            if len(rows := (chosen == index).nonzero()[:, 0]):
                values[rows] = basin.sample(given.take(rows))
        return values

    def log_prob(self, values: Tensor, given: Given) -> Tensor:
        prior = standard(values[0]).log_prob((values - given.centre) / given.scale)
        logs = [basin.log_prob(values, given) for basin in self.basins]
        logs.append(prior - given.scale.log().sum(1))
        return (torch.stack(logs, 1) + self._chances(given).log()).logsumexp(1)

    def typical(self, index: int, values: Tensor, weights: Tensor, count: int) -> Tensor:
        """`[count, K]`, drawn from those of the weighted `values` that lie in basin `index`."""
        inside = (self.owners(values) == index) & (weights > 0)
        if inside.sum() > 2 * _FEWEST_DRAWS:
            logs = weights[inside].log()
            odds = (flatten_to_size(logs, _FEWEST_DRAWS) * logs).softmax(0)
            return values[inside][torch.multinomial(odds, count, replacement=True)]
        return self.seeds[index] + _ABOUT_SEED * torch.randn_like(values[:1].expand(count, -1))

    def reweighted(self, values: Tensor, given: Given, weights: Tensor) -> "Subject":
        """With the `log_weights` that give each basin its share of the weighted `values`."""
        wanted = weights @ one_hot(self.owners(values), len(self.basins)).to(weights)
        subject, slight = self, weights.square().sum()
        for _ in range(10 * (len(self.basins) > 1)):
            ratios = (wanted + slight) / (weights @ subject._shares(given) + slight)
            subject = subject._replace(log_weights=subject.log_weights + ratios.log())
        return subject

    def mended(self, values: Tensor, given: Given, weights: Tensor) -> "Subject":
        """With each basin's `latent` fitted to the weighted `values`."""
        owners, basins = self.owners(values), []
        for index, basin in enumerate(self.basins):
            latents = basin.latents(values, given)[0]
            basins.append(
                basin._replace(latent=improved(basin.latent, latents, weights * (owners == index)))
            )
        return self._replace(basins=basins)

    def plain(self) -> "Subject":
        """With the basins' Gaussians as they are, but for heavier tails."""
        return self._replace(
            basins=[b._replace(latent=standard(b.moments[0])) for b in self.basins]
        )


def fit_basin(values: Tensor, terms: Tensor, slopes: Tensor, latent: Mixture, dof: float) -> Basin:
    """From `values` `[n, K]` under two sets of noise levels: `terms` and `slopes` lead with 2."""
    sizes = slopes.norm(dim=2, keepdim=True).log()
    gain = _regression(terms[1] - terms[0], (sizes[1] - sizes[0]).nan_to_num(0.0, 0.0, 0.0))
    variance, mean = torch.var_mean(values, 0)
    inputs = torch.cat([values - mean, terms[0]], 1)
    found = _regression(inputs, slopes[0] / _gains(terms[0], gain))
    curvature, pull = found.split([len(mean), terms.shape[2]])
    sizes, turn = torch.linalg.eigh(-(curvature + curvature.T) / 2)
    curvature = turn * sizes.clamp(min=0) @ turn.T
    pull[-1] += mean @ curvature
    return Basin(curvature, pull, gain, torch.stack([mean, variance]), latent, dof)


def standard(like: Tensor) -> Mixture:
    """One t law of unit scale, for points such as `like` `[K]`."""
    return gaussians(torch.zeros_like(like)[None], torch.eye(len(like)).to(like)[None])


def improved(mixture: Mixture, points: Tensor, weights: Tensor) -> Mixture:
    """`mixture` refitted, and with more components if Akaike's criterion favours them."""
    usable = points.isfinite().all(1) & (weights > 1e-3 * weights.mean())
    if usable.sum() < _FEWEST_DRAWS:
        return mixture
    points, weights = points[usable], weights[usable] / weights[usable].sum()
    fits = [fit_mixture(mixture, points, weights, split=False)]
    if 2 * len(fits[0].centres) <= _MOST_COMPONENTS:
        fits.append(fit_mixture(fits[0], points, weights, split=True))

    def score(fit: Mixture) -> float:
        numbers = (fit.linears.numel() + fit.bends.numel()) / 2 + 2 * fit.centres.numel()
        return (weights @ fit.log_prob(points) - numbers * weights.square().sum()).item()

    return max(fits, key=score)


def _gains(terms: Tensor, gain: Tensor) -> Tensor:
    return (terms @ gain).clamp(-_MOST_GAIN, _MOST_GAIN).exp()


def _regression(inputs: Tensor, targets: Tensor) -> Tensor:
    """Least squares, in which the largest quarter of the targets count for less."""
    sizes = targets.norm(dim=1, keepdim=True)
    weighted = inputs * (sizes.quantile(0.75) / sizes).nan_to_num(1.0).clamp(max=1).square()
    gram = weighted.T @ inputs
    gram.diagonal().mul_(1 + 1e-9).add_(1e-30)
    return torch.linalg.solve_ex(gram, weighted.T @ targets).result.nan_to_num(0.0, 0.0, 0.0)

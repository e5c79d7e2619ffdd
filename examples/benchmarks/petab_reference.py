"""A long run on the real model, whose weights owe nothing to `infer`.

Tempered SMC takes particles from the prior to the posterior, and a mixture with heavy tails is
fitted to them and refined. The answer is importance sampling from that mixture alone, so it does
not rest on how well the particles mixed. All of it is in the prior's unit cube, where the ridges of
a model with log-uniform priors are straight and a point outside costs no solve.
"""

import warnings
from contextlib import suppress

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import logsumexp
from sklearn.mixture import GaussianMixture

KEPT_ESS = 0.6  # at each temperature
JUMPS = 1.0  # accepted independent proposals per particle, after which a temperature is left
SWEEPS = 4  # at most, at one temperature
GOOD_SHARE = 0.3  # if fewer independent proposals are accepted, local moves are added
FAST_MOVES = 4
# Each Gaussian comes in these widths, with these shares.
WIDTHS, SHARES = np.array([1.0, 1.4, 2.5]), np.array([0.55, 0.35, 0.1])
REFITS, BATCH = 4, 10  # the latter in multiples of the particles


def at_nominal(model):
    point = {name: torch.tensor([v], dtype=torch.float64) for name, v in model.nominal.items()}
    return float(model(point))


class Cube:
    """A model as a function on the unit cube. It counts its solves, and keeps no archive."""

    def __init__(self, model):
        self.model, self.names, self.solves = model, list(model.prior), 0
        self.fast = np.isin(self.names, model._fast)
        at_nominal(model)  # from its first call, a Simulator knows the shape of its outputs
        self.width = len(model.fn(model.nominal))

    def values(self, cube):
        columns = torch.from_numpy(cube).unbind(-1)
        return {k: self.model.prior[k].icdf(u) for k, u in zip(self.names, columns, strict=True)}

    def __call__(self, cube, outputs=None):
        """The log likelihood and the outputs, which are solved for unless they are given."""
        inside = np.flatnonzero(((cube > 0) & (cube < 1)).all(1))
        values = self.values(cube[inside])
        if outputs is None:
            outputs = np.full((len(cube), self.width), np.nan)
            points = torch.stack(list(values.values()), 1).tolist()
            for row, point in zip(inside, points, strict=True):
                with suppress(*self.model.reject_on):
                    outputs[row] = self.model.fn(dict(zip(self.names, point, strict=True)))
            self.solves += len(inside)
        logs = np.full(len(cube), -np.inf)
        logs[inside] = self.model._log_likelihood(torch.from_numpy(outputs[inside]), values).numpy()
        return logs, outputs


class Mixture:
    """Gaussians fitted to points, and wider copies of them."""

    def __init__(self, points, rng):
        self.rng, centre, dim = rng, points.mean(0), points.shape[1]
        root = np.linalg.cholesky(np.cov(points.T) + 1e-14 * np.eye(dim))
        count = int(np.clip(len(np.unique(points, axis=0)) / (2 * dim**2 + 50), 1, 40))
        fit = GaussianMixture(count, max_iter=30, reg_covar=1e-5, random_state=rng.integers(2**31))
        with warnings.catch_warnings(action="ignore"):
            fit.fit(np.linalg.solve(root, (points - centre).T).T)
        self.means = centre + fit.means_ @ root.T
        self.roots = root @ np.linalg.cholesky(fit.covariances_)
        self.shares = np.outer(fit.weights_, SHARES)
        log_volumes = np.linalg.slogdet(self.roots)[1][:, None] + dim * np.log(WIDTHS)
        self.log_peaks = np.log(self.shares) - log_volumes - dim / 2 * np.log(2 * np.pi)

    def log_parts(self, points):
        pairs = zip(self.means, np.linalg.inv(self.roots), strict=True)
        squares = np.stack([(((points - m) @ inverse.T) ** 2).sum(1) for m, inverse in pairs], 1)
        return (self.log_peaks - squares[..., None] / (2 * WIDTHS**2)).reshape(len(points), -1)

    def log_density(self, points):
        return logsumexp(self.log_parts(points), 1)

    def draw(self, count):
        return self._from_parts(self.rng.choice(self.shares.size, count, p=self.shares.ravel()))

    def step(self, points, length):
        """A Crank-Nicolson step, which leaves the mixture as it is."""
        parts = self.log_parts(points)
        return self._from_parts(
            (parts + self.rng.gumbel(size=parts.shape)).argmax(1), points, length
        )

    def _from_parts(self, parts, points=0.0, length=1.0):
        part, width = np.divmod(parts, len(WIDTHS))
        means = self.means[part]
        noise = np.einsum("nij,nj->ni", self.roots[part], self.rng.normal(size=means.shape))
        return (
            means + np.sqrt(1 - length**2) * (points - means) + length * WIDTHS[width, None] * noise
        )


def effective(log_weights):
    return np.exp(2 * logsumexp(log_weights) - logsumexp(2 * log_weights))


def resample(log_weights, count, rng):
    edges = np.exp(log_weights - log_weights.max()).cumsum()
    return edges.searchsorted((np.arange(count) + rng.random()) / count * edges[-1])


class Particles:
    def __init__(self, target, count, rng):
        self.target, self.rng, self.beta, self.step = target, rng, 0.0, 0.5
        self.points = rng.random((count, len(target.names)))
        self.logs, self.outputs = target(self.points)

    def cool(self):
        """Go to the next temperature, and resample."""
        gains, most = self.logs - self.logs.max(), np.log(1 - self.beta)
        wanted = KEPT_ESS * np.isfinite(gains).sum()

        def spare(log_rise):
            return effective(np.exp(log_rise) * gains) - wanted

        last = spare(most) >= 0
        rise = np.exp(most if last else brentq(spare, -700, most))
        self.beta = 1.0 if last else self.beta + rise
        rows = resample(rise * gains, len(gains), self.rng)
        self.points, self.logs = self.points[rows], self.logs[rows]
        self.outputs = self.outputs[rows]

    def offer(self, points, log_ratio=0.0, outputs=None):
        """A Metropolis-Hastings step. Returns the share accepted."""
        logs, outputs = self.target(points, outputs)
        taken = -self.rng.exponential(size=len(logs)) < self.beta * (logs - self.logs) + log_ratio
        self.points[taken], self.logs[taken] = points[taken], logs[taken]
        self.outputs[taken] = outputs[taken]
        return taken.mean()

    def differences(self, others):
        """Steps of differential evolution, of lengths that span two orders of magnitude."""
        first, second = others[self.rng.integers(len(others), size=(2, len(self.points)))]
        return (first - second) * 10 ** self.rng.uniform(-2, 0, (len(first), 1))

    def move(self, wanted, sweeps):
        """Until each has jumped `wanted` times on average, or for `sweeps`. Returns all states."""
        start = self.points.copy()
        mixture, jumps, states = Mixture(start, self.rng), 0.0, []

        def offer(points):
            return self.offer(
                points, mixture.log_density(self.points) - mixture.log_density(points)
            )

        while jumps < wanted and len(states) < sweeps:
            jumps += (share := offer(mixture.draw(len(start))))
            if share < GOOD_SHARE:
                share = offer(mixture.step(self.points, self.step))
                self.step = min(0.9, self.step * np.exp(share - 0.35))
                self.offer(self.points + self.differences(start))
            for _ in range(FAST_MOVES * self.target.fast.any()):
                steps = self.differences(start) * self.target.fast
                self.offer(self.points + steps, outputs=self.outputs)
            states.append(self.points.copy())
        return np.concatenate(states)


def importance_sample(target, mixture, count):
    """Points, their log weights, and the best log likelihood among them."""
    points = mixture.draw(count)
    logs = target(points)[0]
    return points, logs - mixture.log_density(points), logs.max()


def long_run(model, seed, *, particles, ess, max_solves, hints=None):
    """Equally weighted draws by name, and the run's figures.

    The importance sampling ends at an effective sample size of `ess`, or after `max_solves`.
    `hints` are more draws by name to fit the proposal to, for an arm that the particles lose.
    """
    rng, target, size = np.random.default_rng(seed), Cube(model), BATCH * particles
    population = Particles(target, particles, rng)
    while population.beta < 1:
        population.cool()
        population.move(JUMPS, SWEEPS)
    states = population.move(3 * JUMPS, 3 * SWEEPS)
    if hints is not None:
        cube = np.transpose([model.prior[name].cdf(hints[name]).numpy() for name in target.names])
        states = np.r_[states, cube]
    mixture, batches = Mixture(states, rng), []
    for _ in range(REFITS):
        batches.append(importance_sample(target, mixture, 2 * size)[:2])
        points, log_weights = map(np.concatenate, zip(*batches, strict=True))
        # The largest weights are cut for the fit, which would otherwise collapse onto them.
        cut = np.minimum(log_weights, np.sort(log_weights)[-particles // 10])
        chosen = points[resample(cut, size, rng)]
        mixture = Mixture(np.r_[chosen, rng.permutation(states)[: 2 * particles]], rng)
    batches, log_weights, before = [], np.zeros(1), target.solves
    while effective(log_weights) < ess and target.solves - before < max_solves:
        batches.append(importance_sample(target, mixture, size))
        log_weights = np.concatenate([batch[1] for batch in batches])
    draws = np.concatenate([batch[0] for batch in batches])[resample(log_weights, 100_000, rng)]
    figures = {
        "log_evidence": round(float(logsumexp(log_weights) - np.log(len(log_weights))), 3),
        "ess": round(effective(log_weights)),
        "best_log_likelihood": round(float(max(batch[2] for batch in batches)), 2),
        "solves": target.solves,
    }
    return {name: value.numpy() for name, value in target.values(draws).items()}, figures

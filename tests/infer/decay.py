"""A small fit in each form that `infer` takes, and its answer by quadrature."""

import numpy as np
import torch
from scipy import special, stats

import torchmc as mc

TIMES = np.linspace(0, 4, 5)
DATA = np.array([3.1, 1.4, 0.8, 0.4, 0.1])
SD = 0.2
PRIOR = {"height": stats.norm(0, 5), "rate": stats.lognorm(1.0)}


def simulate(p):
    return p["height"] * np.exp(-p["rate"] * TIMES)


def likelihood(outputs, p):
    return torch.distributions.Normal(outputs, p.get("sd", SD))


def log_likelihood(p):
    """For one point, or a grid of them."""
    sd = p.get("sd", SD)
    misfits = (p["height"] * np.exp(-p["rate"] * t) - y for t, y in zip(TIMES, DATA, strict=True))
    return sum(-0.5 * (misfit / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi)) for misfit in misfits)


def simulator(fn=simulate, prior=PRIOR, **options):
    return mc.Simulator(fn, likelihood, prior, **{"data": DATA, **options})


def black_box(fn=log_likelihood, prior=PRIOR, **options):
    return mc.BlackBox(fn, prior, **options)


def infer(target, **options):
    return mc.infer(target, **{"seed": 0, "progress": False, **options})


class Counted:
    """A function that remembers the points that it got, and can raise at one call."""

    def __init__(self, fn, raises_at=None):
        self.fn, self.raises_at, self.points = fn, raises_at, []

    def __call__(self, p):
        if len(self.points) == self.raises_at:
            self.raises_at = None
            raise OSError("The licence has expired.")
        self.points.append(tuple(float(value) for value in p.values()))
        return self.fn(p)

    @property
    def num_repeats(self):
        return len(self.points) - len(set(self.points))


class Truth:
    """The evidence and the marginals, from the midpoints of a grid over `ranges`."""

    def __init__(self, log_likelihood=log_likelihood, prior=PRIOR, size=400, **ranges):
        ranges = {"height": (1.0, 5.0), "rate": (0.0, 2.0), **ranges}
        self.edges = {name: np.linspace(*ranges[name], size + 1) for name in prior}
        middles = [(edges[1:] + edges[:-1]) / 2 for edges in self.edges.values()]
        grid = dict(zip(prior, np.meshgrid(*middles, indexing="ij", sparse=True), strict=True))
        density = log_likelihood(grid) + sum(prior[name].logpdf(grid[name]) for name in prior)
        cell = np.prod([edges[1] - edges[0] for edges in self.edges.values()])
        self.log_evidence = special.logsumexp(density) + np.log(cell)
        self.mass = special.softmax(density)

    def distance(self, posterior):
        """The worst error in the probability that a parameter lies below some value."""
        errors = []
        for axis, (name, edges) in enumerate(self.edges.items()):
            true = np.moveaxis(self.mass, axis, 0).reshape(len(edges) - 1, -1).sum(1).cumsum()
            below = posterior.samples[name].numpy()[:, None] <= edges[1:]
            errors.append(np.abs(posterior.weights.double().numpy() @ below - true).max())
        return max(errors)

    def check_errors(self, posterior):
        """`error` is a bound for 95% of runs, so half as much again is passed in one of 1,000."""
        assert self.distance(posterior) <= 1.5 * posterior.error
        if np.isfinite(posterior.log_evidence_error):
            miss = abs(posterior.log_evidence - self.log_evidence)
            assert miss < 4 * posterior.log_evidence_error + 1e-3  # the grid's own error

    def check(self, posterior, tolerance=0.04):
        assert posterior.converged
        assert posterior.error <= tolerance
        assert posterior.log_evidence_error < 2.5 * tolerance
        self.check_errors(posterior)


TRUTH = Truth()

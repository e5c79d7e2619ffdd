"""How often the log evidence of `smc` lies outside three stated errors with no warning.

Run as `python examples/benchmarks/stated_error.py [--quick]`. Every problem has a known evidence.
Most are too hard for the smaller budget, where a run has to warn.
"""

import argparse
import math
import warnings

import numpy as np
import torch
from torch import distributions as dist

import torchmc as mc

HEADER = (
    "| Problem | Evaluations | Quiet, covered | Quiet, not covered | Warned, needlessly "
    "| Warned, rightly | Median error when quiet |\n|---|--:|--:|--:|--:|--:|--:|"
)
# A warning is needless if the log evidence is this near the truth.
NEAR = 0.1


def on_cube(log_likelihood, dim, half_width, log_integral=0.0):
    """The target and its log evidence, from the likelihood's integral over the cube."""
    prior = dist.Uniform(torch.full((dim,), -half_width).double(), half_width)
    return mc.Target(log_likelihood, prior), log_integral - dim * math.log(2 * half_width)


def normal(x):
    return -0.5 * (x.square() + math.log(2 * math.pi))


def rotations(rng, *shape):
    return torch.tensor(np.linalg.qr(rng.normal(size=shape))[0])


def egg_box():
    """18 sharp peaks in 2 dimensions."""

    def height(x):
        return (2 + (x / 2).sin().prod(1)) ** 5

    ticks = (torch.arange(1000).double() - 499.5) * math.pi / 100
    on_grid = height(torch.cartesian_prod(ticks, ticks)).logsumexp(0).item()
    return on_cube(height, 2, 5 * math.pi, on_grid + 2 * math.log(math.pi / 100))


def unequal_modes():
    """Three rotated Gaussians in 8 dimensions, whose volumes differ by a factor of 25."""
    rng = np.random.default_rng(0)
    centres, turns = torch.tensor(rng.uniform(-5, 5, (3, 8))), rotations(rng, 3, 8, 8)
    widths = torch.tensor(np.outer([0.6, 0.5, 0.4], np.geomspace(0.4, 1.2, 8)))
    log_heights = torch.tensor([0.2, 0.5, 0.3]).log() - widths.log().sum(1)

    def density(x):
        white = torch.einsum("nki,kij->nkj", x[:, None] - centres, turns) / widths
        return (normal(white).sum(2) + log_heights).logsumexp(1)

    return on_cube(density, 8, 10.0)


def log_gamma():
    """Four modes in 10 dimensions, half of which have a one-sided tail."""
    skewed = torch.tensor([1, 0, 1, 1, 1, 1, 0, 0, 0, 0]).bool()

    def density(x):
        left, right = ((u - u.exp()).where(skewed, normal(u)) for u in (30 * x + 5, 30 * x - 5))
        both = left[:, :2].logaddexp(right[:, :2]) - math.log(2)
        return both.sum(1) + right[:, 2:].sum(1) + 10 * math.log(30)

    return on_cube(density, 10, 0.5)


def funnel():
    """The first of 10 coordinates is the log sd of the others, which have correlation 0.95."""
    inner = dist.MultivariateNormal(torch.zeros(9).double(), 0.95 + 0.05 * torch.eye(9).double())

    def density(x):
        return normal(x[:, 0]) + inner.log_prob(x[:, 1:] / x[:, :1].exp()) - 9 * x[:, 0]

    torch.manual_seed(0)
    reach = inner.sample((200_000,)).abs().amax(1) * torch.randn(200_000).exp()
    return on_cube(density, 10, 10.0, (reach < 10).double().mean().log().item())


def rosenbrock():
    """A curved valley in 10 dimensions. Each term links two neighbours, so a grid integrates it."""

    def link(this, following):
        return -100 * (following - this**2) ** 2 - (1 - this) ** 2

    ticks = torch.linspace(-5, 5, 2001, dtype=torch.float64)
    transfer, mass = link(ticks[:, None], ticks).exp() / 200, torch.ones_like(ticks) / 200
    for _ in range(9):
        mass = mass @ transfer
    return on_cube(lambda x: link(x[:, :-1], x[:, 1:]).sum(1), 10, 5.0, mass.sum().log().item())


def rotated_skew(dim=25):
    """Logs of gamma variables along 25 directions, none of which is an axis."""
    widths = torch.logspace(-1, 0, dim, dtype=torch.float64)
    turn = rotations(np.random.default_rng(0), dim, dim)

    def density(x):
        u = x @ turn / widths
        return (2 * u - u.clamp(max=20).exp() * (u - 19).clamp(min=1) - widths.log()).sum(1)

    return on_cube(density, dim, 5.0)


def narrow_mode():
    """Two modes of equal mass in 5 dimensions. One has a hundredth of the other's volume."""
    centres, widths = torch.tensor([[-3.0, 3.0], [1.0, 0.4]], dtype=torch.float64)

    def density(x):
        each = normal((x[..., None] - centres) / widths) - widths.log()
        return each.sum(1).logsumexp(1) - math.log(2)

    return on_cube(density, 5, 8.0)


PROBLEMS = [egg_box, unequal_modes, narrow_mode, log_gamma, funnel, rosenbrock, rotated_skew]


def report(name, target, truth, budget, seeds):
    """Print one row."""
    runs = [mc.smc(target, max_evaluations=budget, seed=seed, progress=False) for seed in seeds]
    errors = np.abs([run.log_evidence - truth for run in runs])
    wrong = errors > [3 * run.log_evidence_error for run in runs]
    warned = np.array([bool(run.warnings) for run in runs])
    near = errors < NEAR
    counts = [~warned & ~wrong, ~warned & wrong, warned & near, warned & ~near]
    typical = "" if warned.all() else f"{np.median(errors[~warned]):.3f}"
    cells = [name, f"{budget:,}", *[str(count.sum()) for count in counts], typical]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed, 1,000 evaluations")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mc.SamplingWarning)
    print(HEADER)
    for problem in PROBLEMS:
        target, truth = problem()
        for budget in [1000] if options.quick else [10_000, 50_000]:
            seeds = range(1 if options.quick else options.seeds)
            report(problem.__name__, target, truth, budget, seeds)


if __name__ == "__main__":
    main()

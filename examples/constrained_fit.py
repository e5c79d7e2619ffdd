"""Fit a growth curve that must rise, level off and start at a known value, and check the fit.

The curve is a polynomial of degree 6, which left free follows the noise up and down. The data are
simulated, so both fits can be compared with the truth.

Run as `python examples/constrained_fit.py [--quick]`.
"""

import argparse

import torch

import torchmc as mc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="4 starts instead of 64")
num_starts = 4 if parser.parse_args().quick else 64

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)


def true_curve(t):
    return 1 - torch.exp(-5 * t)


def curve(coefficients, t):
    return coefficients @ (2 * t - 1) ** torch.arange(7)[:, None]


times, grid = torch.rand(25), torch.linspace(0, 1, 21)
sizes = true_curve(times) + 0.1 * torch.randn(25)


def misfit(coefficients):
    """The negative log likelihood under Student's t noise, which is robust but not convex."""
    residuals = (sizes - curve(coefficients, times)) / 0.1
    return 2.5 * torch.log1p(residuals**2 / 4).sum(-1)


def starts_at_zero(coefficients):
    return curve(coefficients, grid[:1])


def rises_ever_more_slowly(coefficients):
    gains = curve(coefficients, grid).diff()
    return torch.cat([gains.diff(), -gains[..., -1:]], -1)


starts = torch.randn(num_starts, 7)
shape = {"eq": starts_at_zero, "ineq": rises_ever_more_slowly}
free = mc.minimize(misfit, starts)
shaped = mc.minimize(misfit, starts, **shape)

print(shaped, end="\n\n")
print(mc.optimize.kkt_report(misfit, shaped.best().x, **shape), end="\n\n")
for name, fit in (("free", free.best()), ("constrained", shaped.best())):
    distance = (curve(fit.x, grid) - true_curve(grid)).square().mean().sqrt()
    print(f"{name:12} misfit {fit.value:6.2f}, RMS distance from the true curve {distance:.3f}")

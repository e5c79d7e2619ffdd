"""Infer the location of a 10-dimensional skew normal from simulations alone.

Location and skew are 10 in every coordinate, each estimate uses 10 simulations, and the similarity
has bandwidth 0.55, as in the ABC experiment of the kernel HMC paper (Strathmann and others, 2015).
"""

import argparse
import math
import warnings

import torch
from torch import distributions as dist

import torchmc as mc

DIM, LOCATION, SKEW, BANDWIDTH, NUM_POINTS, PRIOR_SD = 10, 10.0, 10.0, 0.55, 10, 10.0


def simulate(location):
    """A data set `[N, point, DIM]` for each row, from the density 2 N(z) Phi(SKEW * sum(z))."""
    z = torch.randn(len(location), NUM_POINTS, DIM, dtype=location.dtype)
    keep = torch.randn_like(z[..., :1]) < SKEW * z.sum(-1, keepdim=True)
    return location[:, None] + torch.where(keep, z, -z)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    budget = 1500 if parser.parse_args().quick else 40_000

    torch.manual_seed(0)
    truth = torch.full((DIM,), LOCATION, dtype=torch.float64)
    observed = simulate(truth[None])[0]
    target = mc.abc_target(
        simulate,
        observed,
        dist.Normal(torch.zeros_like(truth), PRIOR_SD),
        summary=lambda data: data.mean(1),
        bandwidth=BANDWIDTH,
        num_simulations=10,
        in_torch=True,
    )

    # The summary is nearly Gaussian, which gives an answer to compare with.
    shift = SKEW * math.sqrt(2 / math.pi / (1 + DIM * SKEW**2))
    blur = (torch.eye(DIM).double() - shift**2) / NUM_POINTS + BANDWIDTH**2 * torch.eye(DIM)
    covariance = (blur.inverse() + torch.eye(DIM) / PRIOR_SD**2).inverse()
    mean = covariance @ blur.inverse() @ (observed.mean(0) - shift)
    print(f"Gaussian approximation: sd {covariance.diag().sqrt().mean():.3f}")

    print("kernel              evaluations  least ESS     sd  worst error in a mean")
    for kernel in mc.AdaptiveMetropolis(), mc.KernelHMC():
        with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
            options = {"init": observed.mean(0), "max_evaluations": budget, "progress": False}
            chains = mc.sample(target, kernel, seed=0, **options)
        ess, sd = mc.diagnostics.ess(chains.samples).min(), chains.samples.std((0, 1)).mean()
        error = (chains.expectation() - mean).abs().max()
        name = type(kernel).__name__
        print(f"{name:19} {chains.num_evaluations:11,} {ess:10.0f} {sd:6.3f} {error:22.3f}")


if __name__ == "__main__":
    main()

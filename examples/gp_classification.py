"""Classify glass fragments with a Matérn Gaussian process, averaging over its hyperparameters."""

import argparse

import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.priors import LogNormalPrior

import torchmc as mc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a run too short to converge")
quick = parser.parse_args().quick

inputs, is_window = mc.gp.load_glass()
held_out = torch.arange(len(inputs)) % 3 == 0

covariance = ScaleKernel(
    MaternKernel(nu=2.5, lengthscale_prior=LogNormalPrior(1.0, 1.0)),
    outputscale_prior=LogNormalPrior(1.0, 1.5),
)
# The classes barely overlap, so the output scale is large, and there Laplace's method is noisy.
target = mc.gp.GPClassification(
    inputs[~held_out], is_window[~held_out], covariance, approximation="ep"
)
chains = mc.sample(target, max_evaluations=200 if quick else 3000, seed=0)
print(chains.summary())

median = {name: draws.flatten(0, 1).median(0).values for name, draws in chains.samples.items()}
print(f"\nNoise of the log likelihood at the median: {target.estimator_noise(median, seed=0):.2f}")

probabilities = target.predict_proba(inputs[held_out], chains, max_draws=20 if quick else 500)
of_truth = probabilities.gather(1, is_window[held_out, None].long())
print(f"Held-out fragments classified correctly: {(of_truth > 0.5).sum()} of {len(of_truth)}")
print(f"Held-out log loss: {-of_truth.log().mean():.3f}")

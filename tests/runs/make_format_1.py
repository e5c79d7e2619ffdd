"""Write the format_1 files, which every later release must load and resume.

Run it only to change format 1 before its release: the fixtures stand for files that users hold.
"""

from pathlib import Path

import torch
from torch import distributions as dist

import torchmc as mc

SETTINGS = {"num_chains": 2, "num_warmup": 5, "num_samples": 5, "seed": 1, "progress": False}


def fixture_model():
    prior = {"rate": dist.Gamma(2.0, 1.0), "weights": dist.Dirichlet(torch.ones(3))}
    target = mc.Target(lambda v: 3 * v["rate"].log() - v["rate"], prior).double()
    return target, mc.RandomWalk(step_size=0.5)


def default_model():
    """A black box for the default kernel, whose tuning is the most that a file holds."""
    return mc.BlackBox(lambda x: -abs(x - 1.0), dist.Normal(0.0, 3.0))


if __name__ == "__main__":
    chains = mc.sample(*fixture_model(), **SETTINGS)
    chains.save(Path(__file__).with_name("format_1.pt"))
    chains = mc.sample(default_model(), max_evaluations=600, seed=1, progress=False)
    chains.save(Path(__file__).with_name("format_1_default.pt"))

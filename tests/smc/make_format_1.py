"""Write the files of format 1 that every later release must load.

Run it only to change format 1 before its release: the fixtures stand for files that users hold.
"""

from contextlib import suppress
from pathlib import Path

import torch
from torch import distributions as dist

import torchmc as mc

CHECKPOINT = Path(__file__).with_name("format_1_checkpoint.pt")
PARTICLES = Path(__file__).with_name("format_1_particles.pt")
SETTINGS = {"num_particles": 40, "seed": 1, "progress": False}


def fixture_model(fail_at=None):
    batches = []

    def log_likelihood(values):
        batches.append(None)
        if len(batches) == fail_at:
            raise KeyboardInterrupt
        return 60 * values["rate"].log() - 20 * values["rate"]

    prior = {"rate": dist.Gamma(2.0, 1.0), "weights": dist.Dirichlet(torch.ones(3))}
    return mc.Target(log_likelihood, prior).double()


if __name__ == "__main__":
    mc.importance_sample(fixture_model(), **SETTINGS).save(PARTICLES)
    CHECKPOINT.unlink(missing_ok=True)
    with suppress(KeyboardInterrupt):
        mc.smc(fixture_model(fail_at=3), checkpoint=CHECKPOINT, **SETTINGS)

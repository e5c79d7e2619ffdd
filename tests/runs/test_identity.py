"""Which changes to a kernel a resume notices."""

import numpy as np
import pytest
import torch
from runs.models import assert_same_chains, gaussian, run
from torch import distributions as dist

import torchmc as mc
from torchmc._storage.identity import check_same_run
from torchmc._storage.options import describe


def correlated(value):
    return dist.MultivariateNormal(torch.zeros(2), torch.eye(2) + value)


def cloud(shift):
    return torch.arange(80.0).sin().reshape(40, 2) + shift


CHANGES = {
    "step_size-HMC": lambda v: mc.HMC(step_size=np.float64(v / 10), num_steps=2),
    "num_steps-HMC": lambda v: mc.HMC(num_steps=v),
    "step_size-MALA": lambda v: mc.MALA(step_size=v / 10),
    "step_size-KernelHMC": lambda v: mc.KernelHMC(step_size=v / 10, num_steps=2),
    "num_steps-KernelHMC": lambda v: mc.KernelHMC(step_size=0.1, num_steps=(1, v)),
    "step_size-tuned": lambda v: mc.KernelHMC(**{1: {}, 2: {"step_size": 1, "num_steps": 1}}[v]),
    "surrogate.ridge": lambda v: mc.KernelHMC(surrogate=mc.surrogates.Lite(ridge=v)),
    "distribution=": lambda v: mc.Independent({1: dist.Normal, 2: dist.Cauchy}[v](0.0, 2.0)),
    "distribution.scale": lambda v: mc.Independent(dist.Normal(0.0, float(v))),
    "distribution.scale_tril": lambda v: mc.Independent(correlated(v)),
    "points": lambda v: mc.Kameleon(points=cloud(v)),
    "kernels.0.step_size": lambda v: mc.Gibbs({(0, 1): mc.MALA(step_size=v)}),
    "blocks": lambda v: mc.Gibbs({v - 1: mc.RandomWalk(), 2 - v: mc.RandomWalk()}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_the_same_options_resume(name, tmp_path):
    options = {"init": [0.0, 0.0], "num_warmup": 4, "num_samples": 4, "num_chains": 2}
    options |= {"checkpoint": tmp_path / "run.pt", "resume": True}
    first = run(gaussian, CHANGES[name](1), **options)
    with pytest.raises(ValueError, match=f"written with kernel.{name.split('-')[0]}"):
        run(gaussian, CHANGES[name](2), **options)
    assert_same_chains(run(gaussian, CHANGES[name](1), **options), first)


def test_the_record_holds_arguments_only_and_a_new_one_is_passed_over(tmp_path):
    record = dict(describe("kernel", mc.MALA(step_size=0.5, mass="dense", target_accept=0.6)))
    older = {"kernel": "MALA", "kernel.step_size": 0.5, "kernel.mass": "dense"}
    assert record == {**older, "kernel.target_accept": 0.6}
    check_same_run(tmp_path, older, record)

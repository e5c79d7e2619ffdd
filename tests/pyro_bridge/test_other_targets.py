"""Simulators and other targets under Pyro's driver."""

import math

import numpy as np
import pytest
import torch
from pyro.infer import MCMC
from pyro.infer.autoguide import init_to_value
from runs.models import assert_mean
from torch import distributions as dist

import torchmc as mc

pytestmark = pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")

PRIOR = {"rate": dist.Gamma(2.0, 1.0), "angle": mc.Periodic(0.0, 1.0)}


def simulator(**options):
    """A count of 7 at three times the rate, so that the rate's posterior is Gamma(9, 4)."""
    return mc.Simulator(
        lambda p: [3 * p["rate"]],
        lambda outputs, p: dist.Poisson(outputs),
        PRIOR,
        data=[7],
        fast=["angle"],
        **options,
    )


def drive(kernel, num_samples=3, warmup_steps=0, **options):
    mcmc = MCMC(kernel, num_samples, warmup_steps, disable_progbar=True, **options)
    mcmc.run()
    return mcmc


def test_a_simulators_posterior_is_right():
    target = simulator()
    kernel = mc.PyroKernel(target, mc.AdaptiveMetropolis())
    mcmc = drive(kernel, 400, 100)
    draws = mcmc.get_samples()
    assert_mean(draws["rate"][None], 9 / 4)
    assert 0 <= draws["angle"].min() < draws["angle"].max() < 1
    assert mcmc.diagnostics()["model evaluations"]["chain 0"] == len(target.archive)
    torch.testing.assert_close(kernel.rescue()[0], draws)


@pytest.mark.parametrize(
    ("kernel", "driver"),
    [
        ({}, {"initial_params": {"rate": torch.tensor(math.log(2))}}),
        ({"init_strategy": init_to_value(values={"rate": torch.tensor(2.0)})}, {}),
    ],
)
def test_a_start_is_given_as_for_a_model(kernel, driver):
    target = simulator()
    drive(mc.PyroKernel(target, **kernel), **driver)
    assert target.archive.to_pandas()["rate"][0] == pytest.approx(2)


def test_chains_in_processes_share_an_archive(tmp_path):
    kernel = mc.PyroKernel(simulator(archive=tmp_path), mc.RandomWalk())
    rates = drive(kernel, num_chains=2, mp_context="fork").get_samples()["rate"]
    stored = mc.Archive(tmp_path).to_pandas()["rate"].to_numpy()
    assert np.isclose(rates[:, None], stored).any(1).all() and len(stored) >= 2 * 4


def test_a_cube_and_a_target_with_no_prior():
    cube = mc.BlackBox(lambda x: 0.0, mc.UnitCube(lambda u: 10 + u, 2))
    assert (drive(mc.PyroKernel(cube)).get_samples()["x"].floor() == 10).all()
    kernel = mc.PyroKernel(mc.BlackBox(lambda x: -x @ x))
    assert drive(kernel, initial_params={"x": torch.ones(2)}).get_samples()["x"].shape == (3, 2)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="pass initial_params"):
        drive(mc.PyroKernel(mc.BlackBox(sum)))
    with pytest.raises(ValueError, match=r"names \['typo'\]"):
        drive(mc.PyroKernel(simulator()), initial_params={"typo": torch.ones(())})
    with pytest.raises(TypeError, match="no arguments"):
        MCMC(mc.PyroKernel(simulator()), 1, disable_progbar=True).run([7])
    with pytest.raises(ValueError, match="noisy=True to the Simulator"):
        mc.PyroKernel(simulator(), noisy=True)

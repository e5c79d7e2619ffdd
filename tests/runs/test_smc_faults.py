"""The faults that `sample` survives, met by `smc`."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from runs.models import Counted, gaussian, quietly, raiser, run
from torch import distributions as dist

import torchmc as mc

PRIOR = dist.Normal(torch.zeros(1), 1.0)


def smc(target, **options):
    return quietly(mc.smc, target, num_particles=100, **options)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: math.inf if x[0] > 1 else 0.0, r"\+inf at x=\[\d"),
        (lambda x: None, r"None at x=\["),
        (lambda x: [0.0, 0.0], r"shape \[2\] at x=\["),
        (lambda x: -math.inf, "zero"),
    ],
)
def test_smc_names_a_bad_value(fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        smc(mc.BlackBox(fn, PRIOR))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: torch.where(x[:, 0] > 1.5, math.nan, gaussian(x)), "returned NaN"),
        (lambda x: gaussian(x) - 1e8, "float32 cannot resolve"),
    ],
)
def test_smc_warns_once(fn, message):
    assert sum(message in text for text in smc(mc.Target(fn, PRIOR)).warnings) == 1


@pytest.mark.parametrize("error", [RuntimeError("solver"), KeyboardInterrupt()])
def test_smc_goes_on_after_an_exception(error, tmp_path):
    options = {"checkpoint": tmp_path / "run.pt", "resume": True}
    for fail_at in (1, 4):
        with pytest.raises(type(error)):
            smc(Counted(noisy=True, fail_at=fail_at, failure=raiser(error)), **options)
    assert error.particles.samples["a"].shape == (100,)
    resumed, whole = smc(Counted(noisy=True), **options), smc(Counted(noisy=True))
    assert torch.equal(resumed.samples["a"], whole.samples["a"])
    with pytest.raises(ValueError, match="holds particles"):
        run(Counted(noisy=True), **options)


def test_smc_does_not_depend_on_its_workers():
    def on(executor):
        def estimate(x, rng):
            return -x @ x + 0.2 * rng.normal()

        return smc(mc.BlackBox(estimate, PRIOR, noisy=True, executor=executor)).samples

    with ThreadPoolExecutor(3) as pool:
        assert torch.equal(on(pool), on(None))

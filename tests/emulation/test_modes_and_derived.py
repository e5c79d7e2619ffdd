"""What `infer` reports beside its draws."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Normal

import torchmc as mc


def squares(noise):
    """The sign of `a` is unknown, and `noise` sets how deep the valley between the signs is."""
    prior = {"a": stats.norm(0.3, 1), "b": stats.norm(0, 1)}
    return mc.Simulator(
        lambda p: np.array([p["a"] ** 2, p["b"]]),
        lambda y, p: Normal(y, noise),
        prior,
        data=np.array([1.0, 0.0]),
    )


@pytest.mark.parametrize("noise", [0.05, 0.26])
def test_modes_get_their_shares_whether_far_apart_or_near(noise):
    posterior = mc.infer(squares(noise), seed=0, progress=False)
    grid = np.linspace(-3, 3, 6000)
    density = stats.norm(0.3, 1).pdf(grid) * stats.norm(grid**2, noise).pdf(1)
    first, second = posterior.modes
    assert first.share == pytest.approx(density[3000:].sum() / density.sum(), abs=posterior.error)
    assert first.share + second.share == pytest.approx(1)
    assert (first.point["a"].item(), second.point["a"].item()) == pytest.approx((1, -1), abs=0.15)


def test_a_shallow_dip_makes_no_second_mode():
    assert len(mc.infer(squares(0.6), seed=0, progress=False).modes) == 1


def with_derived(derive):
    def log_likelihood(p):
        return -2 * (p["a"] - 1) ** 2 - 2 * (p["b"] - p["a"]) ** 2, derive(p)

    return mc.BlackBox(log_likelihood, {"a": stats.norm(), "b": stats.norm()})


def test_smooth_derived_quantities_come_with_a_surrogates_draws():
    def derive(p):
        return {"growth": np.exp(p["a"] * p["b"]), "pair": np.array([np.sin(p["a"]), 2.0])}

    posterior = mc.infer(with_derived(derive), seed=0, progress=False)
    a, b = posterior.samples["a"], posterior.samples["b"]
    assert not posterior.exact
    assert (posterior.derived["growth"].log() - a * b).abs().mean() < 0.01
    assert (posterior.derived["pair"][:, 0] - a.sin()).abs().mean() < 0.01
    assert torch.allclose(posterior.derived["pair"][:, 1], torch.full_like(a, 2.0))


def test_a_rough_one_is_left_out_by_name_and_comes_with_exact_draws():
    target = with_derived(lambda p: {"steps": np.sin(1e6 * p["a"]), "sum": p["a"] + p["b"]})
    with pytest.warns(mc.SamplingWarning, match=r"\['steps'\] are left out.*exact=True"):
        assert list(mc.infer(target, seed=0, progress=False).derived) == ["sum"]
    posterior = mc.infer(target, exact=True, seed=0, progress=False)
    assert torch.allclose(posterior.derived["steps"], (1e6 * posterior.samples["a"]).sin())

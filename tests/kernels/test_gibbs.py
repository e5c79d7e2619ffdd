"""Blocks, conditionals and scans."""

import pyro
import pytest
import torch
from kernels import zoo
from torch import distributions as dist

import torchmc as mc

NORMAL = dist.Normal(0.0, 1.0)
CENTRES = torch.tensor([-1.0, 0.0, 2.0]).double()
WEIGHTS = torch.tensor([0.2, 0.3, 0.5]).double()


def mixture():
    """`label` has `WEIGHTS`, and `x` is N(CENTRES[label], 1)."""
    prior = {"label": dist.Categorical(WEIGHTS), "x": NORMAL}
    return mc.Target(lambda v: CENTRES[v["label"]] * (v["x"] - CENTRES[v["label"]] / 2), prior)


def label(values):
    return dist.Categorical(logits=WEIGHTS.log() - 0.5 * (values["x"][:, None] - CENTRES) ** 2)


def location(values):
    return dist.Normal(CENTRES[values["label"]], 1.0)


@pytest.mark.parametrize("scan", ["fixed", "random"])
def test_exact_conditionals_are_always_accepted(scan):
    chains = zoo.run(mixture(), mc.Gibbs({"label": label, "x": location}, scan=scan), num_warmup=20)
    assert chains.samples["x"].diff().all()
    assert chains.samples["label"].dtype == torch.long
    zoo.assert_means(torch.eye(3)[chains.samples["label"]], WEIGHTS, most_error=0.02)


@pytest.mark.parametrize("update", [mc.MALA(), mc.KernelHMC(), lambda _: dist.Normal(0.0, 2.0)])
def test_a_discrete_block_alternates_with_any_other(update):
    draws = zoo.run(mixture(), mc.Gibbs({"label": label, "x": update})).samples
    residual = zoo.moments(draws["x"], CENTRES[draws["label"]], 1)
    errors = torch.cat([torch.eye(3)[draws["label"]] - WEIGHTS, residual], -1)
    zoo.assert_means(errors, 0.0, most_error=0.06)


def test_a_pyro_models_discrete_site_is_no_block():
    def model():
        chosen = pyro.sample("label", pyro.distributions.Categorical(WEIGHTS))
        pyro.sample("x", pyro.distributions.Normal(CENTRES[chosen], 1.0))

    with pytest.raises(ValueError, match="summed out"):
        zoo.run(mc.PyroTarget(model), mc.Gibbs({"label": label, "x": location}))


def test_hmc_alternates_with_kernel_hmc_on_a_block_that_has_no_gradient():
    target = mc.Target(lambda v: 0.5 * v["a"] * v["b"].detach(), {"a": NORMAL, "b": NORMAL})
    kernel = mc.Gibbs({"a": mc.HMC(), "b": mc.KernelHMC()})
    a, b = zoo.run(target, kernel, num_warmup=60, num_samples=60).samples.values()
    products = torch.stack([a * a, a * b, b * b], -1)
    zoo.assert_means(products, [4 / 3, 2 / 3, 4 / 3], most_error=0.08)


def test_a_conditional_of_several_constrained_parameters():
    prior = {"mix": dist.Dirichlet(torch.ones(3).double()), "rate": dist.Gamma(2.0, 1.0)}
    counts = torch.tensor([4.0, 1.0, 0.0]).double()
    target = mc.Target(lambda v: v["mix"].log() @ counts - 3 * v["rate"], prior)
    exact = {"mix": dist.Dirichlet(1 + counts), "rate": dist.Gamma(2.0, 4.0)}
    chains = zoo.run(target, mc.Gibbs({("rate", "mix"): lambda _: exact}), num_warmup=1)
    assert chains.accepted.all()
    zoo.assert_means(chains.samples["mix"], (1 + counts) / 8, most_error=0.005)
    zoo.assert_means(chains.samples["rate"], 0.5, most_error=0.01)


def test_blocks_of_one_tensor_are_tuned_separately():
    scales, shared = torch.tensor([0.1, 1.0, 1.0, 10.0]), mc.RandomWalk()
    kernel = mc.Gibbs([(0, shared), (slice(1, 3), mc.MALA()), (-1, shared)])
    chains = zoo.run(dist.LogNormal(0.0, scales.double()), kernel)
    zoo.assert_means(zoo.moments(chains.samples.log() / scales, 0, 1), 0.0, most_error=0.06)
    first, _, last = chains.kernel.kernels
    assert 50 < (last.scale * last.scale_tril) / (first.scale * first.scale_tril) < 200


@pytest.mark.parametrize(("scan", "orders"), [("fixed", {"ba"}), ("random", {"ab", "ba"})])
def test_each_sweep_visits_every_block_once(scan, orders):
    visits = []
    blocks = {name: lambda _, name=name: visits.append(name) or NORMAL for name in "ba"}
    zoo.run({"a": NORMAL, "b": NORMAL}, mc.Gibbs(blocks, scan=scan), num_warmup=0, num_samples=30)
    # A conditional is called for the move, and again for the way back.
    assert {a + b for a, b in zip(visits[::4], visits[2::4], strict=True)} == orders


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({}, "must map each block"),
        ({"label": label}, "No block updates 'x'"),
        ({"label": label, "y": location}, "not among the parameters"),
        ({"label": label, ("x", "x"): mc.HMC()}, "twice"),
        ({"label": label, 1: location}, "must name parameters"),
        ({"label": label, "x": mc.HMC}, "kernel instance"),
        ({"label": mc.RandomWalk(), "x": location}, "'label' is discrete"),
        ({"label": location, "x": location}, "'label' is discrete"),
        ({"label": label, "x": lambda v: v["x"]}, "not a draw from one"),
        ({"label": label, "x": lambda v: NORMAL.expand([3, 2])}, "draws shape"),
        ({("label", "x"): label}, "one Distribution for each"),
    ],
)
def test_mistakes_are_named(blocks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        zoo.run(mixture(), mc.Gibbs(blocks))

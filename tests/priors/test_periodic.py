"""Every driver crosses the seam of a periodic parameter, and summaries go round it."""

import math

import numpy as np
import pyro
import pyro.distributions
import pytest
import torch
from scipy import special, stats
from torch import distributions as dist

import torchmc as mc

pytestmark = pytest.mark.filterwarnings("error::torchmc.SamplingWarning")

PEAK, KAPPA = 3.1, 30
ABOVE_ZERO = 0.590  # the mass on this side of the seam at pi
PRIORS = {
    "von Mises": dist.VonMises(0.0, 0.001),
    "periodic": mc.Periodic(-math.pi, math.pi),
    "list": [mc.Periodic(-math.pi, math.pi)],
    "cube": mc.UnitCube(lambda u: math.tau * u - math.pi, 1, periodic=[0], vectorized=True),
}


def peak(angle):
    return KAPPA * torch.cos(angle - PEAK).reshape(len(angle))


def check_chains(angle):
    angle = angle.reshape(angle.shape[:2]).double()
    assert ((-math.pi - 1e-6 <= angle) & (angle < math.pi + 1e-6)).all()
    for value, wanted in ((angle > 0).double(), ABOVE_ZERO), ((angle - PEAK).sin(), 0):
        assert abs(value.mean() - wanted) < 4 * mc.diagnostics.mcse(value) < 0.2


@pytest.mark.parametrize(
    ("prior", "kernel", "init"),
    [
        ("von Mises", None, 3.0),
        ("periodic", mc.RandomWalk(), -math.pi),
        ("list", mc.Gibbs({0: mc.Independent(dist.VonMises(3.0, 10.0))}), [0.3]),
        ("cube", mc.MALA(), None),
        ("periodic", mc.HMC(), 0.5),
    ],
)
def test_chains_cross_the_seam(prior, kernel, init):
    target = mc.Target(peak, PRIORS[prior])
    chains = mc.sample(
        target, kernel, init=init, num_chains=16, num_warmup=100, num_samples=150, seed=0
    )
    check_chains(chains.samples)
    (row,) = chains.summary().values()
    assert abs(row["mean"] - PEAK) < 4 * row["sd"] / math.sqrt(row["ess_bulk"])
    assert row["sd"] == pytest.approx(KAPPA**-0.5, rel=0.15)
    assert row["5%"] < PEAK < math.pi < row["95%"]
    assert chains.expectation().item() == pytest.approx(row["mean"])


def test_particles_have_the_evidence_and_a_circular_summary(tmp_path):
    target = mc.Target(lambda v: peak(v["a"]), {"a": PRIORS["periodic"], "b": stats.norm(7)})
    mc.smc(target, num_particles=1000, seed=0).save(tmp_path / "run.pt")
    particles = mc.load(tmp_path / "run.pt")
    error = particles.log_evidence - math.log(special.i0(KAPPA))
    assert abs(error) < 4 * particles.log_evidence_error
    for name, mean in ("a", PEAK), ("b", 7):
        row = particles.summary()[name]
        assert abs(row["mean"] - mean) < 4 * row["sd"] / math.sqrt(particles.ess / 2) < 0.3


def test_a_turned_circle_is_saved_with_the_run(tmp_path):
    target = mc.BlackBox(lambda hour: 20 * np.cos(hour * math.tau / 24), mc.Periodic(0, 24))
    options = {"kernel": mc.RandomWalk(), "num_chains": 8, "num_warmup": 60, "seed": 0}
    whole = mc.sample(target, num_samples=250, **options)
    mc.sample(target, num_samples=200, checkpoint=tmp_path / "run", **options)
    resumed = mc.sample(
        target, num_samples=250, checkpoint=tmp_path / "run", resume=True, **options
    )
    assert torch.equal(resumed.samples, whole.samples)
    assert 0.3 < (whole.samples < 12).double().mean() < 0.7


def test_a_seam_that_warm_up_could_not_move_is_named():
    target = mc.Target(lambda v: peak(v["phase"]), {"phase": PRIORS["periodic"]})
    kernel = mc.MetropolisHastings(lambda state: dist.Normal(state.position, 2.0))
    with pytest.warns(mc.SamplingWarning) as caught:
        mc.sample(target, kernel, init={"phase": 3.0}, num_warmup=0, num_samples=400, seed=0)
    assert "seam of the periodic parameter 'phase'" in str(caught[0].message)


@pytest.mark.parametrize("prior", [pyro.distributions.VonMises(0.0, 0.001), PRIORS["periodic"]])
def test_pyro(prior):
    def model():
        pyro.factor("fit", KAPPA * torch.cos(pyro.sample("a", prior) - PEAK))

    kernel = mc.RandomWalk()
    chains = mc.sample(
        mc.PyroTarget(model), kernel, num_chains=32, num_warmup=80, num_samples=120, seed=0
    )
    check_chains(chains.samples["a"])
    assert chains.summary()["a"]["sd"] < 0.25
    pyro.set_rng_seed(0)
    start = {"a": torch.tensor(3.0)}
    mcmc = pyro.infer.MCMC(
        mc.PyroKernel(model, kernel), 600, 80, initial_params=start, disable_progbar=True
    )
    mcmc.run()
    check_chains(mcmc.get_samples(group_by_chain=True)["a"])


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("mode", [-3.1, math.pi])
def test_the_mode_is_found_across_the_seam_and_on_it(prior, mode):
    target = mc.BlackBox(lambda a: KAPPA * np.cos(a - mode).sum(), PRIORS[prior])
    best = mc.optimize.find_map(target, init=[2.0] if prior in ("list", "cube") else 2.0)
    assert best.converged and math.cos(best.x.item() - mode) > math.cos(1e-4)


@pytest.mark.parametrize(
    ("prior", "proposal"),
    [
        (PRIORS["periodic"], dist.Normal(PEAK, 0.3)),
        (mc.Periodic(0, math.tau), dist.VonMises(PEAK, 10.0)),
        (mc.Periodic(0, math.tau), dist.Uniform(-math.pi - 0.1, math.pi + 0.1)),
        (
            [PRIORS["periodic"], stats.norm()],
            dist.MultivariateNormal(torch.tensor([PEAK, 0]), torch.tensor([[0.1, 0.1], [0.1, 2]])),
        ),
        ([PRIORS["periodic"], stats.norm()], [stats.norm(PEAK, 0.3), stats.t(4)]),
    ],
)
def test_a_proposal_is_wound_round_the_circle(prior, proposal):
    target = mc.Target(lambda x: peak(x.reshape(len(x), -1)[:, 0]), prior)
    draws = mc.importance_sample(target, proposal, seed=0)
    error = draws.log_evidence - math.log(special.i0(KAPPA))
    assert abs(error) < 4 * draws.log_evidence_error < 0.2


def test_an_exact_conditional_is_always_accepted():
    target = mc.Target(peak, [mc.Periodic(0, math.tau)])
    kernel = mc.Gibbs({0: lambda values: dist.VonMises(PEAK, float(KAPPA))})
    chains = mc.sample(target, kernel, num_chains=16, num_warmup=0, num_samples=50, seed=0)
    assert (chains.samples[:, 1:] != chains.samples[:, :-1]).all()
    assert 0.3 < (chains.samples > math.pi).double().mean() < 0.5

"""What every kernel must do."""

import copy
import io
import sys

import pyro
import pyro.distributions as dist
import pytest
import torch
from kernels import zoo
from pyro.infer import MCMC
from torch.distributions import Distribution

import torchmc as mc
from torchmc._core.state import map_state
from torchmc._kernels.metropolis import metropolis
from torchmc._mcmc.tracing import Traced, flatten

pytestmark = pytest.mark.parametrize("name", zoo.KERNELS)


def tensors_in(value):
    tensors = []
    flatten(value, tensors, [])
    return tensors


def seeded_step(kernel, state, density):
    torch.manual_seed(3)
    return kernel.step(state, density)


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 5), (torch.float64, 1)])
def test_shapes_and_dtypes(name, dtype, count):
    kernel, density, state = zoo.tuned(name, count, dtype=dtype)
    new, info = kernel.step(state, density)
    assert new.extras.keys() == state.extras.keys()
    for before, after in zip(tensors_in(state), tensors_in(new), strict=True):
        assert (after.shape, after.dtype, after.requires_grad) == (before.shape, dtype, False)
    assert info.accepted.dtype == torch.bool
    assert info.accepted.shape == info.log_ratio.shape == (count,)
    assert info.proposed.position.shape == (count, 2)


def test_a_step_changes_neither_its_input_nor_the_kernel(name):
    kernel, density, state = zoo.tuned(name, 8)
    before = copy.deepcopy((state, dict(kernel.state_dict())))
    kernel.step(state, density)
    after = (state, dict(kernel.state_dict()))
    torch.testing.assert_close(tensors_in(after), tensors_in(before), rtol=0, atol=0)


def test_the_state_holds_the_density_of_its_position(name):
    kernel, density, state = zoo.tuned(name, 64)
    new, info = kernel.step(state, density)
    assert torch.equal(new.position[~info.accepted], state.position[~info.accepted])
    fresh = density(new.position, new.beta, grad=kernel.needs_grad)
    torch.testing.assert_close(tensors_in(new), tensors_in(fresh))


def test_evaluations_are_counted_and_announced(name):
    calls = []

    def counted(values):
        calls.append(len(values["loc"]))
        return zoo.log_likelihood(values)

    kernel, density, state = zoo.tuned(name, 8, counted)
    kernel.step(state, density)
    once = 8 + zoo.ROW_CHECK * kernel.needs_grad
    assert sum(calls) == density.tally.num_evaluations == once + 8 * kernel._cost()


def test_tuning_survives_a_file(name):
    kernel, density, state = zoo.bind(name, 8)
    file = io.BytesIO()
    torch.save(zoo.tuning(name).state_dict(), file)
    kernel.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    loaded, original = (seeded_step(k, state, density)[1] for k in (kernel, zoo.tuning(name)))
    assert torch.equal(loaded.proposed.position, original.proposed.position)


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta")
def test_a_step_stays_on_its_device_and_reads_no_value(name):
    if name == "independent" and torch.__version__ < "2.13":
        pytest.skip("this torch cannot draw gamma variates on the meta device")
    kernel, density, state = zoo.tuned(name, 8, device="meta")
    assert all(tensor.is_meta for tensor in tensors_in(kernel.step(state, density)))


def test_a_traced_step_equals_the_plain_one(name, unshielded):
    kernel, density, state = zoo.tuned(name, 8)
    kernel.scan = "fixed"  # a random scan is drawn on the host
    traced = Traced(kernel.step, (state, density), kernel, density, twice=False)
    state = map_state(lambda tensor: tensor.flip(0), state)
    expected = seeded_step(kernel, state, density)
    torch.manual_seed(3)
    torch.testing.assert_close(tensors_in(traced(tensors_in(state))), tensors_in(expected))
    once = 8 + zoo.ROW_CHECK * kernel.needs_grad
    assert density.tally.num_evaluations == once + 16 * kernel._cost()


def test_proposals_are_distributions(name):
    kernel, _, state = zoo.tuned(name, 8)
    pairs = [(kernel, state)]
    if isinstance(kernel, mc.Gibbs):
        _, info = kernel.step(state, zoo.bind(name, 8)[1])
        pairs = [(inner, move[0]) for inner, move in zip(kernel.kernels, info.moves, strict=True)]
    for inner, part in pairs:
        proposal = inner.proposal(part)
        assert isinstance(proposal, Distribution)
        draws = proposal.sample(torch.Size([3]))
        assert draws.shape[:2] == (3, 8)
        assert draws.shape[-1] == part.position.shape[1]
        assert proposal.log_prob(draws).isfinite().all()


def drift_from_exact_draws(name, device="cpu", count=1500):
    kernel, density, start = zoo.tuned(name, count, device=device)
    state = start
    for _ in range(6):
        state, _ = kernel.step(state, density)
    # A kernel that always rejects is invariant too.
    assert (state.position != start.position).all(1).double().mean() > 0.5
    return zoo.worst_z(zoo.statistics(density.space.constrain(state.position)))


def test_invariance(name):
    assert drift_from_exact_draws(name) < zoo.Z


def test_invariance_fails_under_a_broken_accept_rule(name, monkeypatch):
    def counts_the_target_twice(state, move):
        extra = move.proposed.log_prob - state.log_prob
        return metropolis(state, move._replace(log_correction=move.log_correction + extra))

    zoo.tuning(name)
    for key, module in list(sys.modules.items()):
        if key.startswith("torchmc.") and vars(module).get("metropolis") is metropolis:
            monkeypatch.setattr(module, "metropolis", counts_the_target_twice)
    assert drift_from_exact_draws(name, count=600) > zoo.Z


def test_recovers_the_posterior_from_the_prior(name):
    chains = zoo.run(zoo.make_target(), zoo.KERNELS[name](), num_warmup=160, num_samples=100)
    zoo.assert_means(zoo.statistics(chains.samples), 0.0, most_error=0.15)


def test_never_goes_over_a_budget(name):
    chains = mc.sample(
        zoo.make_target(), zoo.KERNELS[name](), max_evaluations=300, seed=0, progress=False
    )
    assert 250 < chains.num_evaluations <= 300


def test_the_likelihood_never_sees_a_point_outside_the_support(name):
    def fussy(values):
        if not (values["rate"] > 0).all() or not values["loc"].isfinite().all():
            raise ValueError("outside the support")
        return -1e6 * values["rate"]

    # The log of this rate has a tail so long that float32 rounds proposals to zero.
    prior = {"loc": dist.Normal(0.0, 1.0), "rate": dist.Gamma(0.02, 1.0)}
    init = {"loc": torch.tensor(0.0), "rate": torch.tensor(1e-37)}
    sizes = {"num_chains": 8, "num_warmup": 30, "num_samples": 5}
    chains = zoo.run(mc.Target(fussy, prior), zoo.KERNELS[name](), init=init, **sizes)
    assert (chains.samples["rate"] > 0).all()


def test_runs_under_pyro(name):
    def model():
        rate = pyro.sample("rate", dist.Gamma(4.0, 2.0))
        pyro.sample("loc", dist.Normal(rate, rate**-0.5))

    kernel = mc.PyroKernel(model, kernel=zoo.KERNELS[name]())
    mcmc = MCMC(kernel, num_samples=60, warmup_steps=40, disable_progbar=True)
    mcmc.run()
    rates = mcmc.get_samples()["rate"]
    assert len(rates.unique()) > 5
    # The target's sd is 1.
    assert abs(rates.mean() - 2) < zoo.Z / mc.diagnostics.ess(rates[None]) ** 0.5


@pytest.mark.cuda
def test_invariance_on_cuda(name):
    assert drift_from_exact_draws(name, "cuda") < zoo.Z


@pytest.mark.cuda
def test_no_synchronisation_on_cuda(name):
    kernel, density, state = zoo.tuned(name, 8, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        new, _ = kernel.step(state, density)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert new.position.is_cuda

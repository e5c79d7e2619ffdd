"""PyroKernel under MCMC and StreamingMCMC, in one process."""

import copy
import gc
import json
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, Predictive
from pyro.infer.autoguide import init_to_value
from pyro.infer.mcmc import StreamingMCMC
from pyro.infer.mcmc.util import initialize_model
from pyro_bridge.models import (
    ONE,
    Counted,
    assert_gaussian,
    assert_mean,
    drive,
    gaussian,
    nested_uniforms,
    noisy_gaussian,
    scipy_gaussian,
    two_scales,
    walk,
)
from scipy import stats
from torch.distributions import constraints

import torchmc as mc


def draws_of(mcmc):
    return mcmc.get_samples(group_by_chain=True)


def test_the_default_kernel_samples_a_scipy_model():
    mcmc = drive(mc.PyroKernel(scipy_gaussian), num_samples=800, warmup_steps=300)
    assert_gaussian(draws_of(mcmc)["x"])


@pytest.mark.parametrize("steps", ["gaussian", "uniform"])
def test_the_random_walk_has_the_right_posterior(steps):
    kernel = mc.PyroKernel(gaussian, mc.RandomWalk(step_distribution=steps))
    assert_gaussian(draws_of(drive(kernel, ONE, num_samples=2000, warmup_steps=300))["x"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: mc.AdaptiveMetropolis(),
        lambda: mc.MALA(),
        lambda: mc.HMC(),
        lambda: mc.Kameleon(),
        lambda: mc.Independent(dist.StudentT(4.0, 0.5, 1.0)),
        lambda: mc.MetropolisHastings(lambda state: dist.Normal(state.position, 1.0)),
        lambda: mc.Gibbs({"x": lambda values: dist.Normal(0.5, math.sqrt(0.5))}),
    ],
)
def test_every_kernel_runs(make):
    mcmc = drive(mc.PyroKernel(gaussian, make()), num_samples=40, warmup_steps=40)
    x = mcmc.get_samples()["x"]
    assert len(x.unique()) > 5
    assert (x - 0.5).abs().max() < 4


def test_sequential_chains_start_afresh_and_each_adapt():
    kernel = walk(two_scales)
    starts, scales = [], []

    def hook(kernel, params, stage, i):
        if stage.startswith("Sample") and i == 0:
            starts.append(kernel.initial_params["b"])
            scales.append(kernel._chain.sampler.kernel.scale.item())

    mcmc = drive(kernel, num_samples=100, warmup_steps=150, num_chains=2, hook_fn=hook)
    assert starts[0] != starts[1]
    assert scales[0] != scales[1]
    report = mcmc.diagnostics()
    assert all(0.1 < rate < 0.7 for rate in report["acceptance rate"].values())
    assert list(report["model evaluations"].values()) == [252, 252]


def test_a_second_run_repeats_the_first_under_the_same_seed():
    mcmc = drive(walk(gaussian))
    first = mcmc.get_samples()["x"]
    mcmc.run()
    assert not torch.equal(mcmc.get_samples()["x"], first)
    pyro.set_rng_seed(0)
    mcmc.run()
    assert torch.equal(mcmc.get_samples()["x"], first)


def test_tuning_stops_after_the_warmup_steps():
    scales = {}

    def hook(kernel, params, stage, i):
        scales.setdefault(stage, []).append(kernel._chain.sampler.kernel.scale.item())

    drive(walk(gaussian), num_samples=30, warmup_steps=200, hook_fn=hook)
    assert len(set(scales["Warmup"][-30:])) > 2
    assert set(scales["Sample"]) == {scales["Warmup"][-1]}


def test_a_walk_climbs_from_afar_at_one_run_of_the_model_per_step():
    far = {"x": torch.tensor(1e4)}
    mcmc = drive(walk(gaussian), ONE, num_samples=1000, warmup_steps=300, initial_params=far)
    assert_gaussian(draws_of(mcmc)["x"])
    assert mcmc.diagnostics()["model evaluations"]["chain 0"] == 1302


def test_each_chain_starts_at_its_initial_params_and_leaves_them_alone():
    given = {"a": torch.tensor([2.0, 4.0]), "b": torch.tensor([-49.0, -51.0])}
    before = copy.deepcopy(given)
    kernel = mc.PyroKernel(two_scales, mc.RandomWalk(step_size=1e-5))
    draws = draws_of(drive(kernel, num_chains=2, initial_params=given))
    torch.testing.assert_close(draws["a"][:, -1], given["a"].exp(), rtol=1e-3, atol=0)
    torch.testing.assert_close(draws["b"][:, -1], given["b"], rtol=1e-3, atol=0)
    torch.testing.assert_close(given, before, rtol=0, atol=0)


def test_a_flat_prior_with_scipy_starts_where_told_and_takes_no_gradient():
    seen = []

    def model():
        x = pyro.sample("x", dist.ImproperUniform(constraints.real, (), ()))
        assert not torch.is_grad_enabled()
        seen.append(x)
        pyro.factor("y", torch.tensor(stats.norm.logpdf(x.numpy(), 1000.0)))

    start = torch.tensor(1001.0, dtype=torch.float64)
    mcmc = drive(walk(model), num_samples=600, warmup_steps=100, initial_params={"x": start})
    assert seen[0] == seen[1] == start
    assert mcmc.get_samples()["x"].dtype == torch.float64
    assert_mean(draws_of(mcmc)["x"], 1000.0, resolution=0.7)


def test_init_strategy_fills_in_what_initial_params_leaves_out():
    kernel = walk(two_scales, init_strategy=init_to_value(values={"a": torch.tensor(20.0)}))
    kernel.initial_params = {"b": torch.tensor(-50.5)}
    kernel.setup(0)
    assert kernel.initial_params["a"].exp() == pytest.approx(20.0)
    assert kernel.initial_params["b"] == -50.5


def test_starts_are_moderate_under_vague_priors_and_plausible_under_sharp_ones():
    def model():
        pyro.sample("vague", dist.Normal(0.0, 1e6))
        pyro.sample("precision", dist.Gamma(1e-3, 1e-3))
        pyro.sample("sharp", dist.Normal(1000.0, 1.0))

    kernel = walk(model)
    kernel.setup(0)
    start = kernel.initial_params
    assert abs(start["vague"]) < 2
    assert abs(start["precision"]) < 2
    assert abs(start["sharp"] - 1000) < 5


def test_a_start_is_sought_until_it_has_density():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("wall", torch.where(x > 1.5, 0.0, -math.inf))

    assert (drive(walk(model)).get_samples()["x"] > 1.5).all()
    with pytest.raises(ValueError, match=r"x=0\.0 has zero density"):
        drive(walk(model), initial_params={"x": torch.tensor(0.0)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"initial_params": {"z": ONE}}, r"initial_params names \['z'\]"),
        ({"initial_params": {"x": torch.ones(2)}}, r"\['x'\] has shape \[2\]"),
        ({"save_params": ["y"]}, r"save_params names \['y'\]"),
    ],
)
def test_wrong_names_and_shapes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        drive(walk(gaussian), **options)


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="either a model or a potential_fn"):
        mc.PyroKernel()
    with pytest.raises(TypeError, match="is not a kernel"):
        mc.PyroKernel(gaussian, mc.RandomWalk)
    with pytest.raises(TypeError, match="the Pyro model itself"):
        mc.PyroKernel(mc.PyroTarget(gaussian))
    with pytest.raises(RuntimeError, match="Call setup"):
        walk(gaussian).sample({"x": ONE})


def test_cleanup_and_a_setup_for_the_transforms_wipe_nothing():
    model = Counted(two_scales)
    kernel = walk(model)
    drive(kernel)
    report, runs = kernel.diagnostics(), model.runs
    kernel.cleanup()
    kernel.cleanup()
    kernel.setup(0)
    assert model.runs == runs + 1
    assert kernel.diagnostics() == report
    assert [len(chain["a"]) for chain in kernel.rescue()] == [20]
    assert kernel.transforms["a"](ONE) == 0


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_draws_of_all_chains_can_be_rescued(error):
    unbroken = draws_of(drive(walk(two_scales), num_chains=2))
    pyro.set_rng_seed(0)
    # A chain takes 2 runs to start, 10 to warm up and 20 to sample.
    kernel = walk(Counted(two_scales, fail_at=32 + 12 + 6, error=error))
    with pytest.raises(error, match="gave up") as caught:
        drive(kernel, num_chains=2)
    assert "rescue()" in caught.value.__notes__[0]
    first, second = kernel.rescue()
    for name in "ab":
        torch.testing.assert_close(first[name], unbroken[name][0])
        torch.testing.assert_close(second[name], unbroken[name][1, :5])


def test_rescue_after_a_failure_in_warmup_is_empty():
    kernel = walk(Counted(two_scales, fail_at=5))
    with pytest.raises(RuntimeError):
        drive(kernel)
    assert kernel.rescue()[0]["a"].shape == (0,)


def test_kept_draws_go_with_their_kernel_and_are_optional():
    kernel = walk(gaussian)
    drive(kernel)
    folder, twin = kernel._folder.path, copy.deepcopy(kernel)
    assert folder.exists()
    assert twin.rescue() == []
    del kernel
    gc.collect()
    assert not folder.exists()
    with pytest.raises(RuntimeError, match="keep_draws=False"):
        drive(walk(gaussian, keep_draws=False)).kernel.rescue()


def test_the_models_own_exception_arrives_unchanged():
    class SolverError(ValueError):
        def __init__(self, reason, code=None, /):
            assert code is not None
            super().__init__(reason)

    model = Counted(gaussian, fail_at=8, error=lambda reason: SolverError(reason, 3))
    with pytest.raises(SolverError):
        drive(walk(model))


def test_hooks_see_unconstrained_detached_values_of_one_dtype():
    weight = torch.nn.Parameter(torch.tensor(2.0))
    seen = []

    def model():
        pyro.sample("p", dist.Dirichlet(weight * torch.ones(3)))
        pyro.sample("x", dist.Normal(torch.tensor(2.0**24 + 1, dtype=torch.float64), 0.1))

    mcmc = drive(walk(model), hook_fn=lambda kernel, params, stage, i: seen.append(params))
    draws = mcmc.get_samples()
    assert seen[-1]["p"].shape == (2,)
    assert {value.dtype for value in seen[-1].values()} == {torch.float64}
    torch.testing.assert_close(draws["p"].sum(1), torch.ones(20, dtype=torch.float64))
    assert (draws["x"] - (2**24 + 1)).abs().max() < 0.6
    assert not draws["p"].requires_grad


def test_a_float32_model_gives_float32_draws_even_with_a_float64_factor():
    assert drive(walk(scipy_gaussian)).get_samples()["x"].dtype == torch.float32


def test_a_rerun_with_other_bounds_uses_them():
    def model(upper):
        pyro.sample("x", dist.Uniform(0.0, upper))

    mcmc = drive(walk(model), 1.0)
    mcmc.run(100.0)
    assert mcmc.get_samples()["x"].max() > 1


def test_save_params_in_any_order():
    assert not hasattr(walk(two_scales), "save_params")
    draws = drive(walk(two_scales), save_params=["b", "a"]).get_samples()
    assert (draws["a"] > 0).all()
    assert (draws["b"] < 0).all()
    mcmc = drive(walk(two_scales), save_params=["b"])
    assert list(mcmc.get_samples()) == list(mcmc.kernel.rescue()[0]) == ["b"]


def test_logging_diagnostics_and_summary(capsys):
    kernel = walk(gaussian)
    assert kernel.logging() is None
    mcmc = MCMC(kernel, num_samples=20)
    mcmc.run()
    mcmc.summary()
    printed = capsys.readouterr()
    assert "Number of divergences: 0" in printed.out
    assert "Logging error" not in printed.err
    assert json.loads(json.dumps(kernel.logging())) == kernel.logging()
    kernel.diagnostics()["divergences"].append(3)
    assert kernel.diagnostics()["divergences"] == []


def test_a_diagnostic_does_not_overwrite_a_site_of_its_name():
    mcmc = drive(walk(lambda: pyro.sample("warnings", dist.Normal(0.0, 1.0))))
    assert "r_hat" in mcmc.diagnostics()["warnings"]


def test_divergences_reach_arviz_as_indices_of_draws():
    arviz = pytest.importorskip("arviz")
    if not hasattr(arviz, "from_pyro"):
        pytest.skip("ArviZ 1 has no from_pyro")
    mcmc = drive(mc.PyroKernel(two_scales, mc.HMC(step_size=100.0)), num_samples=5, warmup_steps=2)
    data = arviz.from_pyro(mcmc, log_likelihood=False)
    assert data.sample_stats["diverging"].values.tolist() == [[True] * 5]


def test_predictive_takes_the_draws():
    def model(y=None):
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.deterministic("double", 2 * x)
        pyro.sample("y", dist.Normal(x, 1e-3), obs=y)

    draws = drive(walk(model), ONE).get_samples()
    assert list(draws) == ["x"]
    predicted = Predictive(model, draws)()
    torch.testing.assert_close(predicted["double"].flatten(), 2 * draws["x"])
    torch.testing.assert_close(predicted["y"], draws["x"], atol=0.01, rtol=0)


@pytest.mark.parametrize("model", [two_scales, nested_uniforms])
def test_streaming_gives_the_statistics_of_the_same_draws(model):
    draws = drive(walk(model), num_chains=2).get_samples()
    pyro.set_rng_seed(0)
    found = drive(walk(model), num_chains=2, driver=StreamingMCMC).get_statistics(False)
    for name in "ab":
        torch.testing.assert_close(found[name]["mean"], draws[name].mean())


def test_a_support_that_depends_on_another_site():
    draws = draws_of(drive(walk(nested_uniforms), num_samples=2000, warmup_steps=200))
    assert (draws["b"] < draws["a"]).all()
    assert_mean(draws["a"], 0.5, resolution=0.12)
    assert_mean(draws["b"], 0.25, resolution=0.12)


def test_initial_params_are_unconstrained_for_a_dependent_support_too():
    kernel = mc.PyroKernel(nested_uniforms, mc.RandomWalk(step_size=1e-5))
    kernel.initial_params = {"a": 0 * ONE, "b": 0 * ONE}
    kernel.setup(0)
    assert kernel.initial_params["b"] == 0.25
    moved = kernel.sample({"a": ONE, "b": 0.7 * ONE})
    assert moved["b"] == pytest.approx(0.7, abs=1e-3)


def test_potential_fn_with_pyros_transforms():
    _, potential, transforms, _ = initialize_model(two_scales)
    kernel = mc.PyroKernel(potential_fn=potential, kernel=mc.RandomWalk())
    with pytest.raises(ValueError, match="pass initial_params"):
        drive(kernel)
    start = {"a": 3 * ONE, "b": -50 * ONE}
    options = {"initial_params": start, "transforms": transforms}
    draws = draws_of(drive(kernel, num_samples=500, warmup_steps=100, **options))
    assert_mean(draws["a"].log(), 3.0, resolution=0.1)


def test_a_noisy_estimate_is_drawn_once_for_each_proposal():
    model = Counted(noisy_gaussian)
    mcmc = drive(walk(model, noisy=True), num_samples=3000, warmup_steps=300)
    assert model.runs == 3302 == mcmc.diagnostics()["model evaluations"]["chain 0"]
    assert_gaussian(draws_of(mcmc)["x"])


def test_equal_params_keep_the_estimate_and_others_move_the_chain():
    model = Counted(noisy_gaussian)
    kernel = mc.PyroKernel(model, mc.RandomWalk(step_size=1e-4), noisy=True)
    kernel.setup(0)
    params, runs = kernel.initial_params, model.runs
    params = kernel.sample({"x": params["x"].clone()})
    assert model.runs == runs + 1
    params["x"].fill_(3.0)
    assert kernel.sample(params)["x"] == pytest.approx(3.0, abs=0.01)


@pytest.mark.parametrize(
    ("model", "noisy", "message"),
    [(scipy_gaussian, False, "has no gradient"), (noisy_gaussian, True, "is noisy")],
)
def test_gradient_kernels_are_refused(model, noisy, message):
    with pytest.raises(ValueError, match=f"{message}. Use KernelHMC"):
        drive(mc.PyroKernel(model, mc.HMC(), noisy=noisy))


def test_nothing_leaks_into_a_users_trace():
    kernel = walk(gaussian)
    with pyro.poutine.trace() as tracer:
        kernel.setup(5)
        kernel.sample(kernel.initial_params)
    assert not tracer.trace.nodes


def test_nan_is_rejected_and_reported_and_does_not_freeze_the_tuning():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(0.0, 1.5 - x), obs=ONE)

    with pytest.warns(mc.SamplingWarning, match="NaN in .* for example at x="):
        mcmc = drive(walk(model), num_samples=200, warmup_steps=200, disable_validation=False)
    assert mcmc.get_samples()["x"].max() < 1.5
    assert mcmc.diagnostics()["acceptance rate"]["chain 0"] > 0.2


def test_an_infinite_density_is_an_error_that_names_the_point():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("spike", torch.where(x > 1, math.inf, 0.0))

    with pytest.raises(ValueError, match=r"\+inf at x="):
        drive(walk(model), num_samples=200, initial_params={"x": 0 * ONE})


def test_a_model_that_reseeds_does_not_disturb_the_chain():
    def model():
        gaussian()
        torch.manual_seed(1)

    expected = draws_of(drive(walk(gaussian), num_chains=2))
    pyro.set_rng_seed(0)
    torch.testing.assert_close(draws_of(drive(walk(model), num_chains=2)), expected)


@pytest.mark.cuda
def test_on_a_gpu():
    def model(y):
        x = pyro.sample("x", dist.Normal(torch.zeros_like(y), 1.0))
        pyro.sample("y", dist.Normal(x, 1.0), obs=y)

    mcmc = drive(walk(model), ONE.cuda(), num_samples=2000, warmup_steps=300)
    assert mcmc.kernel.rescue()[0]["x"].is_cuda
    assert_gaussian(draws_of(mcmc)["x"])

"""bilby, from its own entry point to its own result, against known answers."""

import os
import signal

import numpy as np
import pytest
from bridges.known import (
    ANGLE,
    CUT,
    LAW,
    LOG_ANGLE,
    LOG_EVIDENCE,
    TOLERANCE,
    assert_evidence,
    assert_follows,
    centred,
    log_likelihood,
    redrawn,
)
from scipy import stats

pytestmark = pytest.mark.filterwarnings("error::torchmc.SamplingWarning")


@pytest.fixture
def bilby(monkeypatch):
    import bilby

    # It asks pip for a list of packages on every run, and remembers `clean` for good.
    monkeypatch.setattr(bilby.core.sampler, "env_package_list", lambda **_: {})
    monkeypatch.setattr(bilby.core.utils.command_line_args, "clean", False)
    return bilby


def test_bilby(bilby, tmp_path):
    calls = []

    class Likelihood(bilby.Likelihood):
        def log_likelihood(self, parameters):
            calls.append(parameters)
            return log_likelihood(parameters["x"], parameters["angle"]) + parameters["offset"]

        def noise_log_likelihood(self):
            return -7.0

    def convert(sample, *_):
        sample = sample.copy()
        sample["double"] = 2 * sample["x"]
        return sample

    priors = bilby.prior.PriorDict(conversion_function=convert)
    priors["x"], priors["offset"] = bilby.prior.Normal(0, 1), 3.0
    priors["angle"] = bilby.prior.Uniform(0, 2 * np.pi, boundary="periodic")
    priors["double"] = bilby.prior.Constraint(1, 100)
    options = {"sampler": "torchmc", "outdir": tmp_path, "sampling_seed": 0, "progress": False}
    with pytest.warns(UserWarning, match="not converged"):
        bilby.run_sampler(Likelihood(), priors, max_evaluations=30, **options)
    bilby.run_sampler(Likelihood(), priors, conversion_function=convert, **options)
    result = bilby.read_in_result(outdir=tmp_path, label="label")

    table = result.posterior
    assert table["double"].min() > 1 and result.nested_samples["x"].min() > 0.5
    assert_follows(table["double"] / 2, CUT)
    assert_follows(centred(table["angle"]), ANGLE)
    gaps = table["log_likelihood"] - log_likelihood(table["x"], table["angle"]) - 3 - 7
    assert np.median(abs(gaps)) < 0.05
    truth = LOG_EVIDENCE + LAW.logsf(0.5) - stats.norm.logsf(0.5) + LOG_ANGLE + 3
    assert_evidence(result.log_evidence, result.log_evidence_err, truth)
    assert result.log_bayes_factor == pytest.approx(result.log_evidence + 7)
    assert result.meta_data["torchmc"]["converged"] and result.sampler == "torchmc"
    # bilby tries the likelihood twice before each run.
    assert len(calls) <= result.num_likelihood_evaluations + 4


def test_bilby_with_a_joint_prior_and_processes(bilby, tmp_path):
    class Likelihood(bilby.Likelihood):
        def log_likelihood(self, parameters):
            return log_likelihood(parameters["x"])

    joint = bilby.prior.MultivariateGaussianDist(["x", "y"], covs=[[1, 0.6], [0.6, 1]], mus=[0, 0])
    priors = {name: bilby.prior.MultivariateGaussian(joint, name) for name in "xy"}
    options = {"outdir": tmp_path, "save": False, "npool": 2, "seed": 0, "progress": False}
    result = bilby.run_sampler(Likelihood(), priors, sampler="torchmc", clean=True, **options)
    assert_follows(result.posterior["y"], stats.norm(0.6 * 0.8, (0.64 + 0.36 * 0.2) ** 0.5))
    assert_evidence(result.log_evidence, result.log_evidence_err, LOG_EVIDENCE)


@pytest.fixture
def run(bilby, tmp_path):
    """Runs a function of the parameters by name, always under the same label."""

    def run(fn, priors=None, **options):
        class Likelihood(bilby.Likelihood):
            def log_likelihood(self, parameters):
                return fn(parameters)

        priors = priors or {"x": bilby.prior.Normal(0, 1)}
        options = {"outdir": tmp_path, "seed": 0, "progress": False, "save": False} | options
        return bilby.run_sampler(Likelihood(), priors, sampler="torchmc", **options)

    return run


def measured(parameters):
    return log_likelihood(parameters["x"])


def assert_result(result, law=LAW, truth=LOG_EVIDENCE):
    assert_follows(result.posterior["x"], law)
    assert_evidence(result.log_evidence, result.log_evidence_err, truth)


def gaussian(bilby, names, **options):
    joint = bilby.prior.MultivariateGaussianDist(list(names), **options)
    return {name: bilby.prior.MultivariateGaussian(joint, name) for name in names}


@pytest.mark.parametrize(("order", "kind"), [("xzy", "PriorDict"), ("yxz", "ConditionalPriorDict")])
def test_a_joint_prior_goes_by_its_names(bilby, run, order, kind):
    priors = gaussian(bilby, "xy", mus=[0, 10], covs=[[1, 0.6], [0.6, 1]])
    priors["z"] = bilby.prior.Uniform(-30, -20)
    result = run(measured, getattr(bilby.prior, kind)({name: priors[name] for name in order}))
    assert_result(result)
    assert_follows(result.posterior["y"], stats.norm(10.48, (0.64 + 0.36 * 0.2) ** 0.5))
    assert_follows(result.posterior["z"], stats.uniform(-30, 10))


def test_a_joint_prior_with_two_modes(bilby, run):
    means, shares = np.array([[-3.0, -6.0], [3.0, 2.0]]), np.array([3.0, 1.0])
    covs = [np.array([[1, -0.7], [-0.7, 1]]), np.array([[2, 1], [1, 2]])]
    priors = gaussian(bilby, "yx", nmodes=2, mus=means.tolist(), covs=covs, weights=list(shares))
    result = run(measured, priors)

    variances = np.array([1.25, 2.25])
    masses = shares / 4 * stats.norm.pdf(1, means[:, 1], variances**0.5)
    slopes = np.array([-0.7, 1]) / variances
    centres, sds = means[:, 0] + slopes * (1 - means[:, 1]), np.sqrt([1, 2] - slopes**2 * variances)
    below = stats.norm.cdf(result.posterior["y"].to_numpy()[:, None], centres, sds) @ masses
    assert_follows(below / masses.sum(), stats.uniform())
    assert_evidence(result.log_evidence, result.log_evidence_err, np.log(masses.sum()))


def test_a_joint_prior_keeps_to_its_bounds(bilby, run):
    result = run(measured, gaussian(bilby, "xy", bounds=[(0.5, np.inf), (-np.inf, np.inf)]))
    assert result.posterior["x"].min() >= 0.5
    assert_result(result, CUT, LOG_EVIDENCE + LAW.logsf(0.5) - stats.norm.logsf(0.5))


@pytest.mark.parametrize("joint", [False, True])
def test_a_conditional_prior(bilby, run, joint):
    def around(reference, centre):
        return {"mu": centre, "sigma": reference["sigma"]}

    priors = {"x": bilby.prior.ConditionalGaussian(condition_func=around, mu=0, sigma=0.8)}
    if joint:
        priors |= gaussian(bilby, ["centre", "other"], covs=[[0.36, 0], [0, 1]])
    else:
        priors["centre"] = bilby.prior.Normal(0, 0.6)
    assert_result(run(measured, bilby.prior.ConditionalPriorDict(priors)))


def test_a_slab_and_spike(bilby, run):
    slab = bilby.prior.Uniform(0, 5)
    result = run(measured, {"x": bilby.prior.SlabSpikePrior(slab, 0, spike_height=0.5)})
    assert len(result.posterior) > 1 / TOLERANCE**2
    spike, rest = 0.5 * stats.norm.pdf(0, 1, 0.5), 0.1 * stats.norm.sf(-2)
    assert abs((result.posterior["x"] == 0).mean() - spike / (spike + rest)) < TOLERANCE
    assert_evidence(result.log_evidence, result.log_evidence_err, np.log(spike + rest))


def test_a_constraint_sees_fixed_parameters(bilby, run):
    def convert(sample):
        return sample | ({"gap": sample["x"] - sample["edge"]} if "edge" in sample else {})

    given = {"x": bilby.prior.Normal(0, 1), "edge": 0.5, "gap": bilby.prior.Constraint(0, 100)}
    result = run(measured, bilby.prior.PriorDict(given, conversion_function=convert))
    assert_result(result, CUT, LOG_EVIDENCE + LAW.logsf(0.5) - stats.norm.logsf(0.5))


def test_a_random_prior_is_refused_by_name(bilby, run):
    class Jittered(bilby.prior.Uniform):
        def rescale(self, val):
            return super().rescale(val) + 0.1 * np.random.rand()

    with pytest.raises(ValueError, match=r"transform is random.*\['y'\]"):
        run(measured, {"x": bilby.prior.Normal(0, 1), "y": Jittered(0, 1)})


@pytest.mark.parametrize("options", [{}, {"resume": False}, {"tolerance": 0.03}])
def test_other_data_get_a_new_run(run, tmp_path, options):
    run(measured, save=True)
    result = run(lambda p: log_likelihood(-p["x"]), save=True, **options)
    assert_result(result, stats.norm(-LAW.mean(), LAW.std()))
    assert (tmp_path / "torchmc_label" / "earlier_1" / "run.pt").exists()


def test_a_finished_run_is_kept_or_extended(bilby, run):
    calls = []
    first = run(measured, save=True)
    again = run(lambda p: calls.append(p) or measured(p), save=True, seed=1)
    assert again.log_evidence == first.log_evidence
    assert len(calls) < first.num_likelihood_evaluations / 2
    assert run(measured, save=True, exact=True).meta_data["torchmc"]["exact"]
    shifted = run(lambda p: log_likelihood(p["x"] - 1), {"x": bilby.prior.Normal(1, 1)}, save=True)
    assert_result(shifted, stats.norm(1.8, LAW.std()))


def test_a_live_run_is_left_alone(run):
    calls = []

    def intruding(parameters):
        calls.append(parameters)
        if len(calls) == 10:
            with pytest.raises(FileExistsError, match="still going"):
                run(measured, resume=False)
        return measured(parameters)

    assert_result(run(intruding))


def test_the_advice_on_a_random_likelihood_works(run):
    with pytest.raises(ValueError, match="noisy=True"):
        run(lambda p: redrawn(p["x"]))
    assert_result(run(lambda p: redrawn(p["x"]), noisy=True))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGALRM"])
def test_a_signal_saves_the_run_and_gives_the_exit_code(run, name):
    number, calls = getattr(signal, name), []
    before = signal.getsignal(number)

    def interrupted(parameters):
        calls.append(parameters)
        if len(calls) == 50:
            signal.raise_signal(number)
        return measured(parameters)

    with pytest.raises(SystemExit) as stop:
        run(interrupted, exit_code=77)
    assert stop.value.code == 77 and signal.getsignal(number) == before
    result = run(interrupted, seed=1)
    assert_result(result)
    assert len(calls) < result.num_likelihood_evaluations + 40


def test_queue_size_starts_processes(run, tmp_path):
    def noted(parameters):
        (tmp_path / f"{os.getpid()}.pid").touch()
        return measured(parameters)

    assert_result(run(noted, queue_size=2))
    assert len(list(tmp_path.glob("*.pid"))) > 1

"""Each framework, from its own entry point to its own result, against a known answer."""

import importlib
import sys

import numpy as np
import pytest
from scipy import special, stats

pytestmark = pytest.mark.filterwarnings("error::torchmc.SamplingWarning")

# The default tolerance, which holds for a few events at once. One more sd covers those of a test.
TOLERANCE = 0.05
# The posterior of 1 ~ N(x, 0.5) under x ~ N(0, 1), and that under x > 0.5 too.
LAW = stats.norm(0.8, 0.2**0.5)
CUT = stats.truncnorm((0.5 - 0.8) / 0.2**0.5, np.inf, 0.8, 0.2**0.5)
LOG_EVIDENCE = stats.norm.logpdf(1, 0, 1.25**0.5)
# An angle in [0, 2 pi) with the log likelihood 4 cos(angle), whose mode is on the seam.
ANGLE, LOG_ANGLE = stats.vonmises(4.0), np.log(special.i0(4.0))


def log_likelihood(x, angle=np.pi / 2):
    return -2 * (x - 1) ** 2 - np.log(0.5 * np.sqrt(2 * np.pi)) + 4 * np.cos(angle)


def assert_follows(values, law, weights=None):
    levels = np.linspace(0.1, 0.9, 5)
    below = np.asarray(values)[:, None] < law.ppf(levels)
    assert abs(np.average(below, 0, weights) - levels).max() < TOLERANCE


def centred(angle):
    return (angle + np.pi) % (2 * np.pi) - np.pi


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
    assert abs(result.log_evidence - truth) < 4 * result.log_evidence_err < 0.3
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
    assert abs(result.log_evidence - LOG_EVIDENCE) < 4 * result.log_evidence_err < 0.3


@pytest.mark.parametrize("smooth", [True, False])
def test_cobaya(smooth, tmp_path):
    """A derived value is learned if it can be, and otherwise the draws are real evaluations."""
    import cobaya
    from cobaya.yaml import yaml_load_file

    calls = []

    def bend(x):
        return x**2 if smooth else np.cos(1000 * x)

    def measured(x):
        calls.append(x)
        return log_likelihood(x), {"bent": bend(x)}

    info = {
        "likelihood": {
            "measured": {"external": measured, "output_params": ["bent"]},
            "turned": "lambda angle: 4 * np.cos(angle)",
        },
        "params": {
            "x": {"prior": {"dist": "norm", "loc": 0, "scale": 1}},
            "angle": {"prior": {"min": 0, "max": 2 * np.pi}, "periodic": True},
            "bent": None,
        },
        "prior": {"cut": "lambda x: -1.0 if x > 0.5 else -np.inf"},
        "sampler": {"torchmc": {"seed": 0, "progress": False, "max_evaluations": 20}},
        "output": str(tmp_path / "chains" / "run"),
    }
    with pytest.warns(UserWarning, match="not converged"):
        cobaya.run(info)
    info["sampler"]["torchmc"]["max_evaluations"] = None
    products = cobaya.run(info, resume=True)[1].products(to_getdist=True)
    assert len(calls) <= products["posterior"].num_evaluations
    assert products["sample"].mean("x") == pytest.approx(CUT.mean(), abs=0.1 * CUT.std())

    (table,) = cobaya.load_samples(info["output"])
    assert_follows(table["x"], CUT, table["weight"])
    assert_follows(centred(table["angle"]), ANGLE, table["weight"])
    assert products["posterior"].exact != smooth
    for name, real in {
        "bent": bend(table["x"]),
        "chi2__turned": -8 * np.cos(table["angle"]),
    }.items():
        gap = np.average(abs(table[name] - real), weights=table["weight"])
        assert gap < (0.1 if smooth else 1e-3) * real.std()
    assert (table["minuslogprior__cut"] == 1).all()
    truth = LOG_EVIDENCE + LAW.logsf(0.5) - 1 + LOG_ANGLE
    assert abs(products["logZ"] - truth) < 4 * products["logZstd"] < 0.3
    assert yaml_load_file(info["output"] + ".logZ")["logZ"] == products["logZ"]

    info["sampler"]["torchmc"]["max_evaluations"] = 10
    with pytest.warns(UserWarning, match="not converged after 10 "):
        cobaya.run(info, force=True)


@pytest.mark.parametrize("has_priors", [True, False])
def test_pypesto(has_priors, tmp_path):
    import pypesto
    import pypesto.sample
    from pypesto.objective import AggregatedObjective, NegLogParameterPriors
    from pypesto.objective.priors import get_parameter_prior_dict

    from torchmc.bridges.pypesto import TorchMC

    objective, priors = pypesto.Objective(lambda x: x[0] - log_likelihood(x[1])), None
    law, truth = stats.truncnorm(-1, np.inf, 1, 0.5), stats.norm.logsf(-1) - np.log(8.5) - 2
    if has_priors:
        priors = NegLogParameterPriors([get_parameter_prior_dict(1, "normal", [0, 1])])
        objective = AggregatedObjective([objective, priors])
        law, truth = CUT, LOG_EVIDENCE + LAW.logsf(0.5) - 2
    fixed = {"x_fixed_indices": [0], "x_fixed_vals": [2.0]}
    problem = pypesto.Problem(objective, [0, 0.5], [5, 9], x_priors_defs=priors, **fixed)
    sampler, path = TorchMC({"seed": 0, "show_progress": False}), str(tmp_path / "result.h5")
    pypesto.sample.sample(problem, 2000, sampler, x0=np.array([0.5]), filename=path)
    result = pypesto.store.read_result(path, sample=True)

    chain = result.sample_result
    assert chain.trace_x.shape == (1, 2000, 1) and pypesto.sample.geweke_test(result) == 0
    x = chain.trace_x[0, :, 0]
    assert_follows(x, law)
    gaps = chain.trace_neglogpost - chain.trace_neglogprior + log_likelihood(x) - 2
    assert np.median(abs(gaps)) < 0.05
    assert abs(sampler.log_evidence - truth) < 4 * sampler.log_evidence_error < 0.3
    assert f"{sampler.log_evidence:.3f}" in chain.message
    with pytest.raises(ValueError, match="'x0' are inf apart"):
        sampler.initialize(pypesto.Problem(pypesto.Objective(abs), [0], [np.inf]))


@pytest.mark.parametrize("name", ["bilby", "cobaya", "pypesto"])
def test_a_missing_extra_names_its_install_command(name, monkeypatch):
    for module in {name, *(module for module in sys.modules if module.startswith(f"{name}."))}:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"torchmc.bridges.{name}", raising=False)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{name}\]"'):
        importlib.import_module(f"torchmc.bridges.{name}")

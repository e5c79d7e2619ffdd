"""Input as users have it gives the result of clean input, or a message that names the cause."""

import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, stats

import torchmc as mc
from torchmc._core.checks import as_float_tensor

SHORT = {"kernel": mc.RandomWalk(), "num_chains": 2, "num_warmup": 0, "num_samples": 3, "seed": 0}
short = pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")
HIDDEN = np.ma.masked_equal([[1, -999], [2, 3]], -999)


def bowl(x):
    return (x - 10).square().sum(-1)


@pytest.mark.parametrize(
    "bounds",
    [
        np.array([[0, 1], [2, 5]]),
        torch.tensor([[0, 1], [2, 5]]),
        pd.DataFrame([[0, 1], [2, 5]]),
        [[0, 1], [2, 5]],
        ((0, 1), (2, 5)),
    ],
)
def test_square_bounds_are_refused_with_both_readings(bounds):
    readings = r"Bounds\(\[0.0, 1.0\], \[2.0, 5.0\]\).*Bounds\(\[0.0, 2.0\], \[1.0, 5.0\]\)"
    with pytest.raises(ValueError, match=readings):
        mc.minimize(bowl, [0.5, 3.0], bounds=bounds)


@pytest.mark.parametrize(
    "call",
    [
        lambda: mc.minimize(bowl, [1.0, 1.0], bounds=((0, None), (0, None))),
        lambda: mc.minimize(bowl, [0.5, 0.5], bounds=([0, 1], [0, 1])),
        lambda: mc.integrate(bowl, bounds=[[0, 1], [2, 5]], num_points=64),
        lambda: mc.optimize.grid_search(bowl, bounds=[[0, 1], [2, 5]], polish=True),
        lambda: mc.optimize.decide(lambda x, d: d - bowl(x), draws=[1], bounds=[[0, 1], [2, 5]]),
    ],
)
def test_every_function_refuses_bounds_that_can_be_read_both_ways(call):
    with pytest.raises(ValueError, match=r"ambiguous.*Bounds\(.*Bounds\("):
        call()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "bounds",
    [
        optimize.Bounds([0, 1], [2, 5]),
        ([0, 1], [2, 5]),
        np.array([[0, 0], [2, 5]]),
        [[0, 2], [2, 5]],
    ],
)
def test_clear_bounds_do_not_warn(bounds):
    assert mc.minimize(bowl, [0.5, 3.0], bounds=bounds).x.tolist() == [2, 5]


@pytest.mark.parametrize(
    "table",
    [
        HIDDEN,
        list(HIDDEN),
        [[1, np.ma.masked], [2, 3]],
        pd.DataFrame([[1, None], [2, 3]], dtype="Int64"),
        np.array([[1, "NaT"], [2, 3]], dtype="timedelta64[s]"),
    ],
)
def test_what_is_hidden_is_never_data(table):
    np.testing.assert_equal(as_float_tensor("table", table).numpy(), [[1, np.nan], [2, 3]])
    with pytest.raises(ValueError, match="missing or infinite value in row 0, column 1"):
        mc.gp.GPClassification(table, [0, 1])


def observes(data):
    pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0), obs=data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mc.gp.GPClassification([0, 1], HIDDEN[0]), "missing value in row 1"),
        (lambda: mc.gp.GPClassification([0, 1], list(HIDDEN[0])), "missing value in row 1"),
        (lambda: mc.gp.GPClassification([0, 1], [0, 1]).predict_proba(HIDDEN[0], {}), "missing"),
        (lambda: mc.gp.GPClassification([1j, 2], [0, 1]), "complex"),
        (lambda: mc.sample(bowl, init=HIDDEN[0]), "nan"),
        (lambda: mc.sample(mc.PyroTarget(observes, HIDDEN[0])), "'y' have 1 values that are NaN"),
        (lambda: mc.ModuleTarget(torch.nn.Linear(2, 1), HIDDEN, bowl), "NaN"),
        (lambda: mc.sample(mc.BlackBox(lambda p: p["a"]), init=pd.Series({"a": 1})), "to_dict"),
        (lambda: mc.sample(bowl, init={0: 1.0}), "names must be strings"),
        (lambda: mc.minimize(bowl, [0, 0], bounds={0: (0, 1), 1: (2, 5)}), "not a pair"),
    ],
)
def test_the_cause_is_named(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()


@short
@pytest.mark.parametrize(
    "target",
    [
        {"a": stats.norm(), "b": dist.Gamma(2.0, 1.0)},
        mc.PyroTarget(lambda: [pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "ab"]),
    ],
)
def test_pandas_objects_are_starts_by_name(target):
    frame = pd.DataFrame({"b": [2.0, 3.0], "a": [-1.0, 0.5]}, index=[7, 3])
    for given, plain in [
        ({"init": frame.loc[7]}, {"init": {"b": np.float64(2), "a": np.float64(-1)}}),
        ({"starts": frame}, {"starts": {k: frame[k].to_numpy() for k in frame}}),
    ]:
        found, wanted = (mc.sample(target, **start, **SHORT).samples for start in (given, plain))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@short
@pytest.mark.parametrize("prior", [None, [stats.norm(), stats.gamma(2)]])
def test_pandas_objects_are_starts_of_a_vector(prior):
    frame, target = pd.DataFrame([[-1.0, 2.0], [0.5, 3.0]], index=[7, 3]), mc.Target(bowl, prior)
    for key, given in ("init", frame.loc[7]), ("starts", frame):
        found, wanted = (mc.sample(target, **{key: v}, **SHORT) for v in (given, given.to_numpy()))
        assert torch.equal(found.samples, wanted.samples)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("family", [dist.Uniform, dist.Normal, dist.Gamma, dist.LogNormal])
def test_integer_tensors_are_numbers(family):
    whole = torch.tensor([[1, 2], [3, 4]])
    for make in (
        lambda p: mc.Target(prior={"a": family(*p)}).float(),
        lambda p: mc.PyroTarget(lambda: pyro.sample("a", family(*p).to_event())),
    ):
        found, wanted = (
            mc.importance_sample(make(p), num_particles=8, seed=0) for p in (whole, whole.float())
        )
        assert torch.equal(found.samples["a"], wanted.samples["a"])


def test_a_float_that_torch_has_cut_to_an_integer_is_named():
    with pytest.warns(UserWarning, match="cuts a Python float"):
        mc.Target(prior=dist.Uniform(torch.tensor([0, 1]), 2.5))


def test_inverse_transforms_survive_copies_without_pyro():
    program = """if True:
        import copy, pickle, sys, torch, torchmc as mc
        prior = torch.distributions.Gumbel(1.0, 2.0)
        target = pickle.loads(pickle.dumps(copy.deepcopy(mc.Target(prior=prior))))
        chains = mc.sample(target, mc.Independent(prior), num_warmup=0, num_samples=100, seed=0)
        assert "pyro" not in sys.modules
        print(chains.samples.mean().item(), chains.samples.numel())
    """
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert not output.returncode, output.stderr
    mean, count = map(float, output.stdout.split())
    law = stats.gumbel_r(1, 2)
    assert abs(mean - law.mean()) < 4 * law.std() / np.sqrt(count)


@short
def test_no_column_is_lost_to_a_clash_of_names():
    names = ["k/m", "k.m", "k.m_", "chain", "chain_", "w_dim_0", "w[0]"]
    prior = {name: stats.norm(100 * index) for index, name in enumerate(names)}
    chains = mc.sample(prior | {"w": stats.norm([700, 800])}, **SHORT)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        posterior = chains.to_arviz().posterior
    found = {name: round(float(v.mean()) / 50) / 2 for name, v in posterior.data_vars.items()}
    assert found == {
        "k.m__": 0,
        "k.m": 1,
        "k.m_": 2,
        "chain__": 3,
        "chain_": 4,
        "w_dim_0_": 5,
        "w[0]": 6,
        "w": 7.5,
    }
    assert [round(row["mean"] / 100) for row in chains.summary().values()] == list(range(9))

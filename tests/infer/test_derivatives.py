"""A model's own derivatives: the forms they come in, their check, and what they save."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from formats import test_archives as stored
from infer import test_wide as wide
from infer.decay import DATA, PRIOR, SD, TIMES, TRUTH, Counted, infer, simulate, simulator
from runs.models import quietly
from scipy import sparse, stats
from torch import distributions as dist

import torchmc as mc

POINT = {"height": torch.tensor([2.0]).double(), "rate": torch.tensor([0.5]).double()}
MATRIX = np.column_stack([np.exp(-0.5 * TIMES), -2 * TIMES * np.exp(-0.5 * TIMES)])


def parts(p):
    return {"rate": -TIMES * simulate(p), "height": np.exp(-p["rate"] * TIMES)}


def matrix(p):
    return np.column_stack([parts(p)[name] for name in PRIOR])


def with_jacobian(p):
    return simulate(p), matrix(p)


def in_torch(p):
    return p["height"][:, None] * (-p["rate"][:, None] * torch.tensor(TIMES)).exp()


def torch_likelihood(p):
    return dist.Normal(in_torch(p), SD).log_prob(torch.tensor(DATA)).sum(1)


@pytest.mark.parametrize(
    "form",
    [
        matrix,
        parts,
        lambda p: matrix(p).tolist(),
        lambda p: pd.DataFrame(parts(p)),
        lambda p: sparse.csr_array(matrix(p)),
    ],
)
def test_each_form_of_a_jacobian_is_archived_as_one_matrix(form, tmp_path):
    def fn(p):
        return simulate(p), form(p), {"twice": 2 * p["rate"]}

    simulator(fn, jacobian=True, archive=tmp_path / "a")(POINT)
    archive = mc.Archive(tmp_path / "a")
    np.testing.assert_allclose(archive.jacobian(0), MATRIX)
    assert archive.to_pandas()["twice"][0] == 1


def test_jacobians_follow_the_archive_in_the_order_of_parameters_and_labels():
    def fn(p):
        order = slice(None, None, -1 if p["rate"] < 1 else 1)
        outputs = {"level": pd.Series(simulate(p), TIMES).iloc[order], "sum": p["rate"] + 1}
        return outputs, {"sum": [1, 0], "level": matrix(p)[order, ::-1]}

    def model(fn, prior, **options):
        options |= {"data": pd.Series(DATA, TIMES), "archive": archive}
        return mc.Simulator(fn, lambda y, _: dist.Normal(y["level"], SD), prior, **options)

    archive = mc.Archive()
    model(lambda p: fn(p)[0], PRIOR)({**POINT, "rate": 4 * POINT["rate"]})
    model(fn, dict(reversed(PRIOR.items())), jacobian=True)(POINT)
    assert archive.jacobian(0) is None
    np.testing.assert_allclose(archive.jacobian(-1), np.vstack([MATRIX, [0, 1]]))


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (simulate, r"must return a pair, \(outputs, jacobian\)"),
        (lambda p: (simulate(p), matrix(p).T), r"shape \[2, 5\], but must have \[5, 2\]"),
        (lambda p: (simulate(p), {"rate": TIMES}), r"each of the parameters \['height', 'rate'\]"),
        (lambda p: (simulate(p), "none"), "must be an array of numbers"),
    ],
)
def test_a_jacobian_of_the_wrong_form_is_refused_at_the_first_call(fn, words):
    with pytest.raises((TypeError, ValueError), match=words):
        infer(simulator(counted := Counted(fn), jacobian=True))
    assert len(counted.points) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "jax"}, "is not"),
        ({"jacobian": matrix}, "not True or False"),
        ({"jacobian": True, "noisy": True}, "random"),
        ({"backend": "torch", "executor": 2}, "leave out `executor`"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        simulator(**options)


def test_a_wrong_entry_among_many_is_named_and_the_mended_model_goes_on(tmp_path):
    wrong = wide.WINDOWS.T.copy()
    wrong[1, 41] *= -1
    options = {"jacobian": True, "archive": tmp_path / "a"}
    with pytest.raises(ValueError, match=r"slope of outputs\[1\] in x\[41\]") as caught:
        infer(wide.model(lambda x: (x @ wide.WINDOWS, wrong), **options))
    assert f"gives {wrong[1, 41]:.4g} for" in str(caught.value)
    assert f"difference gives {-wrong[1, 41]:.4g}." in str(caught.value)
    assert len(mc.Archive(tmp_path / "a")) < 50
    assert mc.Archive(tmp_path / "a").jacobian(0) is None
    posterior = infer(wide.model(lambda x: (x @ wide.WINDOWS, wide.WINDOWS.T), **options))
    wide.check(posterior, posterior.samples, *wide.exact())


def test_a_jacobian_in_the_log_of_a_parameter_is_refused():
    prior = {**PRIOR, "rate": stats.uniform(0.1, 0.4)}
    model = simulator(lambda p: (simulate(p), matrix(p) * [1, p["rate"]]), prior, jacobian=True)
    with pytest.raises(ValueError, match=r"Jacobian is wrong.* in rate at"):
        infer(model)


def test_rounded_outputs_and_missing_jacobians_are_no_fault():
    def fn(p):
        return simulate(p).round(4), None if p["height"] < -3 else 1.01 * matrix(p)

    TRUTH.check(infer(simulator(fn, jacobian=True)))


def test_a_resumed_run_pays_for_no_jacobian_twice(tmp_path):
    counted = Counted(with_jacobian, raises_at=115)
    options = {"checkpoint": tmp_path / "run.pt", "resume": True}
    with pytest.raises(OSError, match="licence"):
        infer(simulator(counted, jacobian=True), **options)
    TRUTH.check(infer(simulator(counted, jacobian=True), **options))
    # Those that check the model for a change. A verified Jacobian is not differenced again.
    assert counted.num_repeats < 15
    later = np.array(sorted(set(counted.points[115:]) - set(counted.points[:115])))
    assert not np.isclose(later[1:], later[:-1], rtol=1e-12, atol=0).any()


def test_an_archive_from_before_jacobians_takes_them(tmp_path):
    path = shutil.copy(Path(stored.FOLDER, "1.sqlite"), tmp_path)
    before = mc.Archive(path).to_pandas()
    assert mc.Archive(path).jacobian(0) is None

    def fn(p):
        return stored.simulate(p), {"twice": 2 * np.eye(2, 3), "square": [0, 0, 2 * p["shift"]]}

    old = stored.model(None)
    options = {"data": np.ones(2), "reject_on": ArithmeticError, "archive": path, "jacobian": True}
    point = {"pair": torch.ones(1, 2).double(), "shift": torch.tensor([0.5]).double()}
    mc.Simulator(fn, old.likelihood, old.prior, **options)(point)
    assert mc.Archive(path).to_pandas()[: len(before)].equals(before)
    assert mc.Archive(path).jacobian(-1).tolist() == [[2, 0, 0], [0, 2, 0], [0, 0, 1]]


def test_a_simulator_in_torch_is_batched_and_its_jacobian_archived():
    sizes = []
    model = simulator(lambda p: sizes.append(len(p["rate"])) or in_torch(p), backend="torch")
    TRUTH.check(posterior := infer(model))
    assert sum(sizes) == posterior.num_evaluations > 4 * len(sizes)
    np.testing.assert_allclose(
        model.archive.jacobian(-1), matrix(model.archive.to_pandas().iloc[-1])
    )
    quietly(mc.importance_sample, model, method="plain", num_particles=50)
    assert model.archive.jacobian(-1) is None


def test_a_field_in_torch_takes_fewer_calls_than_one_jacobian_by_differences():
    size = 450
    windows = np.repeat(np.eye(3), size // 3, 0) / (size // 3) ** 0.5
    prior = dist.Normal(torch.zeros(size).double(), 1.0)
    model = wide.model(lambda x: x @ torch.tensor(windows), prior, backend="torch")
    posterior, total = infer(model), 1 + wide.SD**2
    evidence = stats.norm.logpdf(wide.DATA, 0, total**0.5).sum()
    seen = posterior.samples.numpy() @ windows
    wide.check(posterior, seen, wide.DATA / total, wide.SD / total**0.5, evidence)
    assert posterior.num_evaluations < size


@pytest.mark.parametrize(
    "hide",
    [torch.Tensor.detach, lambda rate: torch.from_numpy(rate.numpy())],
    ids=["detached", "in NumPy"],
)
def test_what_autograd_cannot_see_is_differenced(hide):
    def hidden(p):
        return {**p, "rate": hide(p["rate"])}

    wanted = mc.optimize.find_map(mc.Target(torch_likelihood, PRIOR), num_starts=2, seed=0).x
    for target in (
        mc.Target(lambda p: torch_likelihood(hidden(p)), PRIOR),
        model := simulator(lambda p: in_torch(hidden(p)), backend="torch"),
    ):
        found = mc.optimize.find_map(target, max_evaluations=1000, seed=0)
        assert found.converged
        assert abs(found.x["rate"] - wanted["rate"]) < 0.01
    assert model.archive.jacobian(-1) is None


def gaussian(kind):
    """Twelve parameters between bounds, under a correlated likelihood that is far from them."""
    size, mixing = 12, torch.eye(12).double() + 0.3
    prior = dist.Uniform(torch.full((size,), -5.0).double(), 5.0)
    if kind == "torch":
        return mc.Target(lambda x: dist.Normal(x @ mixing, 0.3).log_prob(0 * x).sum(1), prior)

    import pyro

    def model():
        x = pyro.sample("x", pyro.distributions.Uniform(prior.low, prior.high).to_event(1))
        pyro.sample("y", pyro.distributions.Normal(x @ mixing, 0.3).to_event(1), obs=0 * prior.low)

    return mc.PyroTarget(model)


@pytest.mark.parametrize("kind", ["torch", "pyro"])
def test_a_gradient_learns_a_density_in_fewer_calls_than_differences_search_it(kind):
    posterior = infer(gaussian(kind), unsearched=1)
    assert posterior.converged
    evidence = -12 * np.log(10) - np.log(1 + 12 * 0.3)
    assert abs(posterior.log_evidence - evidence) < 4 * posterior.log_evidence_error < 0.2
    assert posterior.num_evaluations < 500

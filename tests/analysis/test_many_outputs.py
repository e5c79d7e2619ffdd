"""The limit on outputs, and the memory of a prediction."""

import numpy as np
import psutil
import pytest
from runs.models import quietly
from scipy import stats
from torch.distributions import Normal

import torchmc as mc


def model(size, calls):
    def simulate(x):
        calls.append(x)
        return {"seen": x, "field": np.full(size - 1, x)}

    return mc.Simulator(simulate, lambda o, _: Normal(o["seen"], 1.0), stats.norm(), data=0.5)


@pytest.mark.parametrize(
    ("driver", "most"), [(mc.infer, 2_000_000), (mc.sample, 100_000), (mc.smc, 100_000)]
)
def test_too_many_outputs_are_refused_at_the_first_call(driver, most):
    with pytest.raises(ValueError, match=rf"{most + 1:,} numbers .* at most {most:,}"):
        quietly(driver, model(most + 1, calls := []))
    assert len(calls) == 1


def test_of_very_many_outputs_the_likelihood_is_learned(tmp_path):
    def simulate(p):
        sizes.append(len(x := p["x"]))
        return {"seen": np.where(x < -2, np.nan, x), "field": x[:, None].repeat(20_000, 1)}

    target = mc.Simulator(
        simulate,
        lambda outputs, p: Normal(outputs["seen"] + p["offset"], 0.5),
        {"x": stats.norm(), "offset": stats.norm(0, 0.5)},
        data=1.5,
        fast="offset",
        vectorized=True,
    )
    sizes, options = [], {"checkpoint": tmp_path / "run.pt", "unsearched": 1, "resume": True}
    quietly(mc.infer, target, max_evaluations=40, **options)
    posterior = quietly(mc.infer, target, **options)
    assert posterior.converged and sizes[0] < 10 and sum(sizes) == posterior.num_evaluations
    assert abs(posterior.weights @ (posterior.samples["x"] > 1).double() - 0.5) < posterior.error
    assert (tmp_path / "run.pt").stat().st_size < 2e7
    prediction = mc.predict(posterior.resample(), target, num_samples=40)
    assert prediction.outputs["field"][:, -1].allclose(x := prediction.samples["x"])
    assert abs(x.mean() - 1) < 4 * (1 / 3 / 40) ** 0.5
    assert mc.diagnose(posterior).num_observations == 1


def test_a_prediction_of_many_outputs_has_fewer_draws_or_is_refused():
    target = model(100_000, [])
    result = quietly(mc.importance_sample, target, num_particles=10).resample(4000)
    field = mc.predict(result, target, seed=0).outputs["field"]
    assert 300 < len(field) < 2**28 / 8 / 99_999
    with pytest.raises(MemoryError, match="num_samples"):
        mc.predict(result, target, num_samples=10**7)


@pytest.mark.skipif(not psutil.LINUX, reason="needs a limit on address space")
def test_a_prediction_keeps_to_the_limit_of_its_process(monkeypatch):
    target = model(1000, [])
    result = quietly(mc.importance_sample, target, num_particles=10)
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (2**20, 2**20))
    with pytest.raises(MemoryError, match="num_samples"):
        mc.predict(result, target, num_samples=100)

"""Predictions, against those of a linear model in closed form."""

import arviz
import numpy as np
import pandas as pd
import pytest
import torch
from analysis.lines import DATA, LATER, PRIOR, SD, TIMES, exact_curve, fitted, line
from scipy import stats
from torch.distributions import Distribution, MultivariateNormal, Normal

import torchmc as mc

pytestmark = pytest.mark.filterwarnings("error::torchmc.SamplingWarning")

DRIVERS = ["infer", "sample", "smc"]
LEVELS = np.array([0.05, 0.5, 0.95])[:, None]


def assert_band(band, law, size):
    error = np.sqrt(LEVELS * (1 - LEVELS) / size)
    assert (abs(law.cdf(band) - LEVELS) < 4.5 * error).all()


@pytest.mark.parametrize("driver", DRIVERS)
def test_bands_and_loo_are_the_exact_ones_and_cost_no_simulation(driver):
    result, model, size = fitted(driver)
    calls, size = len(model.archive), 1 / (1 / size + 1 / 1000)
    prediction = mc.predict(result, model, num_samples=1000, seed=0)
    assert len(model.archive) == calls
    assert_band(prediction.band()["seen"], exact_curve(TIMES), size)
    assert_band(prediction.band()["later"], exact_curve(LATER), size)
    assert_band(prediction.band(of="replicates"), exact_curve(TIMES, noise=SD), size)
    curve = prediction.samples["a"][:, None] + prediction.samples["b"][:, None] * torch.tensor(
        TIMES
    )
    torch.testing.assert_close(prediction.outputs["seen"], curve, atol=0.01, rtol=0)

    data = prediction.to_arviz()
    assert data["posterior"].sizes["chain"] == (32 if driver == "sample" else 1)
    assert np.array_equal(data["observed_data"]["y"], DATA)
    assert data["posterior_predictive"]["y"].dims == data["log_likelihood"]["y"].dims
    left_out = [
        exact_curve(TIMES[[i]], np.arange(12) != i, SD).logpdf(DATA[i]).item() for i in range(12)
    ]
    loo = arviz.loo(data, pointwise=True)
    found = loo.loo_i if hasattr(loo, "loo_i") else loo.elpd_i
    # The error of a log mean is the relative spread of its terms, over the root of their number.
    terms = (-prediction.log_likelihood).exp()
    error = (terms.std(0) / terms.mean(0)).numpy() / np.sqrt(size)
    assert (abs(found.values - left_out) < 4.5 * error).all()


def test_a_saved_posterior_predicts_without_its_archive_and_chains_say_that_they_need_it(tmp_path):
    posterior, model, _ = fitted("infer")
    posterior.save(tmp_path / "run.pt")
    again = mc.predict(mc.load(tmp_path / "run.pt"), line(), num_samples=5, seed=1)
    assert torch.equal(
        again.replicates, mc.predict(posterior, model, num_samples=5, seed=1).replicates
    )
    with pytest.raises(ValueError, match="archive lacks the outputs of 32 of 32"):
        mc.predict(fitted("sample")[0], line(), num_samples=1)


def test_a_forecast_that_the_surrogate_cannot_learn_is_warned_of_and_exact_draws_have_it():
    def simulate(p):
        return {"seen": p["x"], "later": np.cos(1000 * p["x"])}

    def reading(name, **options):
        return mc.Simulator(
            simulate,
            lambda o, p: Normal(o[name], 1.0),
            {"x": Normal(0.0, 1.0)},
            data=0.5,
            **options,
        )

    model, options = reading("seen", vectorized=True), {"seed": 0, "progress": False}
    posterior = mc.infer(model, **options)
    narrower = mc.reweight(posterior, model, {"x": Normal(0.0, 0.8)})
    for result in posterior, narrower:
        with pytest.warns(mc.SamplingWarning, match="outputs: 1 of 1 in 'later'[^;]*exact=True"):
            mc.predict(result, model, num_samples=2)
    mc.reweight(posterior, model, reading("seen"), seed=0)
    with pytest.warns(mc.SamplingWarning) as caught:
        mc.reweight(posterior, model, reading("later"), seed=0)
    assert "does not hold. At fresh evaluations" in str(caught[0].message)
    real = mc.predict(mc.infer(model, exact=True, **options), model, num_samples=20)
    torch.testing.assert_close(real.outputs["later"], (1000 * real.samples["x"]).cos())


def predicted(likelihood, data):
    return mc.predict(fitted("infer")[0], line(likelihood, data=data), num_samples=200, seed=0)


def test_one_law_for_repeated_measurements_gives_each_its_own_noise():
    prediction = predicted(None, np.stack([DATA, DATA]))
    gaps = prediction.replicates.diff(dim=1)
    assert prediction.replicates.shape == prediction.log_likelihood.shape == (200, 2, 12)
    assert abs(gaps.std() / (SD * 2**0.5) - 1) < 4 / (2 * gaps.numel()) ** 0.5


def test_named_columns_and_joint_laws_reach_arviz():
    def likelihood(outputs, p):
        joint = MultivariateNormal(outputs["seen"], torch.eye(12, dtype=torch.float64))
        return {"left": Normal(outputs["seen"], SD), "right": joint}

    data = predicted(likelihood, pd.DataFrame({"left": DATA, "right": -DATA})).to_arviz()
    assert np.array_equal(data["observed_data"]["right"], -DATA)
    assert data["posterior_predictive"]["right"].shape == (1, 200, 12)
    assert data["log_likelihood"]["right"].shape == (1, 200, 1)
    assert data["predictions"]["later"].shape == (1, 200, 2)


class Unsampled(Distribution):
    def __init__(self, loc):
        self.loc = loc
        super().__init__(loc.shape, validate_args=False)

    def log_prob(self, value):
        return -(value - self.loc).abs()


@pytest.mark.parametrize(
    ("likelihood", "data"),
    [
        (lambda outputs, p: -(outputs["seen"] - torch.tensor(DATA)).abs(), None),
        (lambda outputs, p: Unsampled(outputs["seen"]), DATA),
    ],
)
def test_without_a_law_to_sample_there_are_outputs_and_terms(likelihood, data):
    prediction = predicted(likelihood, data)
    expected = -(prediction.outputs["seen"] - torch.tensor(DATA)).abs()
    torch.testing.assert_close(prediction.log_likelihood, expected)
    assert "replicates" not in repr(prediction) and "y" in prediction.to_arviz()["log_likelihood"]
    with pytest.raises(ValueError, match="no replicates"):
        prediction.band(of="replicates")


def test_wrong_arguments_are_named():
    posterior, model, _ = fitted("infer")
    with pytest.raises(TypeError, match="and then the model"):
        mc.predict(model, posterior)
    with pytest.raises(TypeError, match="only a Simulator"):
        mc.predict(posterior, mc.Target(prior=PRIOR))
    with pytest.raises(ValueError, match=r"the model has .*'c'"):
        mc.predict(posterior, line(prior={**PRIOR, "c": Normal(0.0, 1.0)}))
    with pytest.raises(ValueError, match="level=90"):
        mc.predict(posterior, model, num_samples=2).band(90)


@pytest.mark.parametrize("seed", [1, 12])
def test_a_pick_far_outside_the_posterior_withholds_nothing(seed):
    target = mc.BlackBox(lambda x: (-1250 * (x - 1) ** 2, {"half": x / 2}), stats.uniform(0, 3))
    posterior = mc.infer(target, tolerance=0.08, unsearched=1, seed=seed, progress=False)
    assert posterior.expectation(lambda x: (posterior.derived["half"] - x / 2).abs()) < 1e-4

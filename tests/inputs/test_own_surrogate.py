"""A user's surrogate, written with public methods alone, guides the kernel."""

import pytest
import torch

import torchmc as mc

CENTRE = torch.tensor([1.0, -2.0], dtype=torch.float64)


class FromValues(mc.surrogates.Surrogate):
    """A quadratic with no cross terms, by least squares. Autograd finds its gradient."""

    uses_values = True

    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.zeros(4, dtype=torch.float64))

    def fit(self, points, values=None):
        terms = torch.cat([points, points**2, torch.ones_like(points[:, :1])], 1)
        self.weights = torch.linalg.lstsq(terms, values[:, None]).solution[:4, 0]
        return self

    def log_density(self, points):
        return torch.cat([points, points**2], -1) @ self.weights


class FromDraws(FromValues):
    """The same by moments, with a gradient of its own in NumPy."""

    uses_values = False

    def fit(self, points, values=None):
        self.weights = torch.cat([points.mean(0) / points.var(0), -0.5 / points.var(0)])
        return self

    def gradient(self, points):
        linear, square = self.weights.view(2, 2).numpy()
        return linear + 2 * square * points.numpy()


@pytest.mark.filterwarnings("error::torchmc.SamplingWarning")
@pytest.mark.parametrize("kind", [FromValues, FromDraws])
def test_its_gradient_is_followed_and_its_fit_is_saved(kind, tmp_path):
    def run(num_samples):
        return mc.sample(
            mc.BlackBox(lambda x: -0.5 * ((x - CENTRE.numpy()) ** 2).sum()),
            mc.KernelHMC(surrogate=kind()),
            init=[0.5, -1.0],
            num_chains=8,
            num_warmup=100,
            num_samples=num_samples,
            checkpoint=tmp_path / "run",
            resume=True,
            seed=0,
            progress=False,
        )

    first, longer = run(60), run(100)
    assert first.kernel.surrogate.weights.any()
    assert torch.equal(longer.kernel.surrogate.weights, first.kernel.surrogate.weights)
    draws = longer.samples
    assert ((draws.mean((0, 1)) - CENTRE).abs() < 4 * mc.diagnostics.mcse(draws)).all()
    # A random walk in two dimensions gives at most 0.15 effective draws a step.
    assert mc.diagnostics.ess(draws).min() > 0.3 * 800

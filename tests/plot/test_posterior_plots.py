"""The corner plot, the fit against the data, and the course of the error."""

import arviz
import numpy as np
import pandas as pd
import pytest
import torch
from analysis.lines import DATA, LATER, TIMES, fitted, line
from numpy.testing import assert_allclose
from torch.distributions import Normal

import torchmc as mc
from torchmc import plot


def area(path):
    rings = [ring.T for ring in path.to_polygons()]
    return abs(sum(x @ np.roll(y, 1) - y @ np.roll(x, 1) for x, y in rings)) / 2


def test_the_corner_plot_counts_weights_and_its_regions_hold_their_mass():
    prior = Normal(torch.zeros(2, dtype=torch.float64), 2.0)
    target = mc.Target(prior=prior)
    wide = mc.importance_sample(target, num_particles=20_000, seed=0, progress=False)
    result = mc.reweight(wide, target, Normal(torch.tensor([1.0, 0.0]), 1.0))
    axes = plot.corner(result, truth=[1.0, 9.0])
    density, edges, _ = axes[0, 0].patches[0].get_data()
    mean = (density * np.diff(edges)) @ (edges[1:] + edges[:-1]) / 2
    assert abs(mean - 1) < 4 / result.ess**0.5
    ring, core = map(area, axes[1, 0].collections[0].get_paths())
    for size, mass in (core, 0.68), (ring + core, 0.95):
        held = 1 - np.exp(-size / (2 * np.pi))
        assert abs(held - mass) < 4 * np.sqrt(mass * (1 - mass) / result.ess)
    assert axes[1, 0].get_ylim()[1] > 9 and not axes[0, 1].get_visible()
    assert plot.corner(wide, color="grey", axes=axes)[1, 0].get_ylim()[1] > 9
    assert axes[1, 0].get_xlim()[0] < -5


def test_modes_are_marked_with_their_shares():
    def log_likelihood(p):
        near = [Normal(place, 0.3).log_prob(p["$x"]) for place in (-2.0, 2.0)]
        return torch.logaddexp(near[0], near[1] + np.log(3))

    target = mc.Target(log_likelihood, {"y": Normal(0.0, 1.0), "$x": Normal(0.0, 3.0)}).double()
    posterior = mc.infer(target, seed=0, progress=False)
    for names, panel in (None, (1, 0)), ("$x", (0, 0)):
        texts = plot.corner(posterior, names)[panel].texts
        shares = [float(text.get_text()[:-1]) / 100 for text in texts]
        assert_allclose(shares, [0.75, 0.25], atol=posterior.error + 0.005)
        assert_allclose([text.xy[panel[0]] for text in texts], [2, -2], atol=0.3)


def test_the_corner_plot_takes_chains_and_entries(named):
    axes = plot.corner(named, ["rate", "w[1]"], truth={"w": [0.0, 0.5]})
    assert (axes[1, 0].get_xlabel(), axes[1, 0].get_ylabel()) == ("rate", "w[1]")
    assert [line.get_ydata()[0] for line in axes[1, 0].lines] == [0.5]
    with pytest.raises(ValueError, match=r"var_names has \['v'\]"):
        plot.corner(named, "v")
    with pytest.raises(ValueError, match=r"truth has the entries \['w'\]"):
        plot.corner(named, truth={"w": 1.0})


def test_the_fit_shows_the_band_and_the_data():
    posterior, model, _ = fitted("infer")
    prediction = mc.predict(posterior, model, num_samples=100, seed=0)
    (ax,) = plot.fit(prediction, pd.Series(TIMES, name="time"), level=0.5)
    low, median, high = prediction.band(0.5, of="replicates").numpy()
    assert_allclose(ax.lines[0].get_ydata(), median)
    assert_allclose(ax.lines[1].get_xydata(), np.c_[TIMES, DATA])
    assert {*ax.collections[0].get_paths()[0].vertices[:, 1]} == {*low, *high}
    assert ax.get_xlabel() == "time"
    later = plot.fit(prediction, {"later": LATER}, of="outputs")[1]
    assert [list(line.get_xdata()) for line in later.lines] == [list(LATER)]
    with pytest.raises(ValueError, match="'y' has 12 rows"):
        plot.fit(prediction, LATER)

    columns = line(lambda o, p: Normal(o["seen"][:, None], 1.0), data=np.c_[DATA, -DATA])
    second = plot.fit(mc.predict(posterior, columns, num_samples=9))[1]
    assert second.get_ylabel() == "y[:, 1]"
    assert_allclose(second.lines[1].get_ydata(), -DATA)


def test_arviz_draws_its_predictive_plot():
    data = mc.predict(*fitted("infer")[:2], num_samples=20, seed=0).to_arviz()
    draw = getattr(arviz, "plot_ppc_dist", None) or arviz.plot_ppc
    draw(data, **({"num_pp_samples": 5} if draw.__name__ == "plot_ppc" else {"num_samples": 5}))
    assert max(len(ax.lines) for ax in plot._axes.pyplot.gcf().axes) > 5


def test_convergence_ends_at_the_stated_error(particles):
    posterior = fitted("infer")[0]
    upper, lower = plot.convergence(posterior)
    assert tuple(upper.lines[0].get_xydata()[-1]) == (posterior.num_evaluations, posterior.error)
    assert upper.lines[1].get_ydata()[0] == 0.04
    assert lower.lines[0].get_ydata()[-1] == posterior.log_evidence
    with pytest.raises(TypeError, match="draws Posterior"):
        plot.convergence(particles)

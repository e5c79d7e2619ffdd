import numpy as np
import pytest
import torch
from matplotlib.colors import to_rgb
from numpy.testing import assert_allclose

import torchmc as mc
from torchmc import plot


def bowl(x):
    return (x - 2).square().sum(-1)


def disc(x):
    return x.square().sum(-1, keepdim=True) - 1


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def is_shaded(ax, point):
    ax.get_legend().set_visible(False)
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3] / 255
    x, y = ax.transData.transform(point).astype(int)
    return not np.allclose(np.median(pixels[y - 4 : y + 5, x - 4 : x + 5], (0, 1)), to_rgb("white"))


def test_the_path_is_drawn_and_the_infeasible_side_is_shaded():
    result = mc.minimize(bowl, [-0.9, 0.0], ineq=disc, record_path=True)
    ax = plot.optimizer_path(result, bowl, ineq=disc)
    assert_allclose(ax.lines[0].get_xydata(), result.path)
    assert legend(ax) == ["iterates", "start", "best", "infeasible"]
    assert is_shaded(ax, (-0.95, 0.75)) and not is_shaded(ax, (0.3, 0.1))


def test_an_equality_is_sliced_through_the_best_point():
    def plane(x):
        return x.sum(-1, keepdim=True) - 3

    result = mc.minimize(bowl, [0.0, 5.0, -1.0], eq=plane, record_path=True)
    ax = plot.optimizer_path(result, eq=plane, dims=(2, 0))
    assert_allclose(ax.collections[0].get_paths()[0].vertices.sum(1), 2, atol=1e-5)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x[2]", "x[0]")


def test_the_objective_is_not_called_beyond_the_bounds():
    def f(x):
        assert (x >= 0).all()
        return (x + 1).square().sum(-1)

    result = mc.minimize(f, [1.0, 2.0], bounds=(0, torch.inf), record_path=True)
    ax = plot.optimizer_path(result, f, bounds=(0, torch.inf))
    assert is_shaded(ax, (-0.15, 1.0)) and not is_shaded(ax, (0.9, 0.3))


def test_many_starts_are_capped():
    ax = plot.optimizer_path(mc.minimize(bowl, torch.randn(40, 2), record_path=True))
    assert len(ax.lines) == 30 + 2


def test_annealing_with_an_objective_that_is_partly_undefined():
    def f(x):
        return bowl(x) + (x[..., 0] + 3).sqrt()

    bounds = ([-4.0, -4.0], [4.0, 4.0])
    result = mc.anneal(f, bounds=bounds, seed=0, record_path=True)
    ax = plot.optimizer_path(result, f, bounds=bounds)
    (star,) = (line for line in ax.lines if line.get_label() == "best")
    assert_allclose(star.get_xydata()[0], result.x)


def test_a_run_that_never_moved_on_a_flat_objective():
    def flat(x):
        return 0 * x[..., 0]

    ax = plot.optimizer_path(mc.minimize(flat, [0.0, 0.0], record_path=True), flat)
    assert ax.get_xlim()[0] < 0 < ax.get_xlim()[1]


def test_a_missing_path_is_explained():
    with pytest.raises(ValueError, match="record_path=True"):
        plot.optimizer_path(mc.minimize(bowl, [0.0, 0.0]))

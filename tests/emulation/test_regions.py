"""Regions are divided, curbed and dropped, and a rough one is answered by evaluations."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from infer.decay import Counted, Truth, black_box, infer
from scipy import stats

from torchmc._learn.atlas import Atlas
from torchmc._learn.coordinates import Coordinates
from torchmc._learn.evaluated import Evaluated
from torchmc._learn.gaps import widest_gap
from torchmc._learn.mixture import Mixture
from torchmc._learn.patch import Patch
from torchmc._learn.refit import refitted
from torchmc._learn.regrouping import regrouped

ONES = torch.ones(2, dtype=torch.float64)
MODEL = SimpleNamespace(
    coordinates=Coordinates(0 * ONES, ONES, ONES < 0, ONES < 0),
    slow=torch.arange(2),
    has_outputs=False,
    log_density=lambda points, values: values[:, 0],
)


def region(*places, log_mass=0.0, **fields):
    centres = torch.tensor([[0.0, place] for place in places], dtype=torch.float64)
    shares = torch.full_like(centres[:, 0], 1 / len(places))
    mixture = Mixture(shares, centres, ONES.diag().repeat(len(places), 1, 1))
    return Patch(mixture, centres[0], log_mass, -20.0, [], **fields)


def evaluated(atlas, count=150):
    """Of equal standard normals, one at the centre of each component."""
    points = atlas.draw(count).points
    centres = torch.cat([patch.mixture.centres for patch in atlas.patches])
    values = (-torch.cdist(points, centres).square() / 2).logsumexp(1)
    return Evaluated(points, values, values[:, None], points[:, :0])


def test_a_gap_is_found_between_groups_and_not_in_a_heavy_tail():
    torch.manual_seed(0)
    points, weights = torch.randn(4000, 2), torch.full((4000,), 1 / 4000)
    points[:, 0].cauchy_()
    assert widest_gap(points, weights) is None
    points[:800, 1] += 10
    column, place = widest_gap(points, weights)
    assert column == 1
    assert 3 < place < 7


@pytest.mark.parametrize(("distance", "places"), [(0.05, [0]), (0.5, [-8, 8])])
def test_only_a_region_that_is_hard_to_learn_is_divided(distance, places):
    torch.manual_seed(0)
    atlas = Atlas(MODEL, [region(-8, 8, age=2, distance=distance)])
    patches = regrouped(atlas, atlas, atlas.draw(4000), evaluated(atlas)).patches
    means = [(patch.mixture.shares @ patch.mixture.centres[:, 1]).item() for patch in patches]
    assert means == pytest.approx(places, abs=1)
    assert sum(math.exp(patch.log_mass) for patch in patches) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("age", "count"), [(1, 5), (3, 1)])
def test_only_the_largest_negligible_regions_are_spared_while_young(age, count):
    torch.manual_seed(0)
    masses = [0.0, *(-8 - index / 2 for index in range(9))]
    atlas = Atlas(MODEL, [region(30 * i, log_mass=m, age=age) for i, m in enumerate(masses)])
    kept = regrouped(atlas, atlas, atlas.draw(2000), evaluated(atlas))
    assert kept.log_masses.tolist() == masses[:count]


def test_a_region_cannot_claim_far_more_mass_than_was_measured_in_it():
    torch.manual_seed(0)
    atlas = Atlas(MODEL, [region(-8, age=1), region(8, age=1)])
    table = evaluated(atlas)

    def smaller_share(*measured):
        fit = refitted(atlas, table, table.points[:0], ONES.new_tensor(measured))
        return fit.log_masses.softmax(0)[1].item()

    assert smaller_share(0.6, 0.4) == pytest.approx(0.5, abs=0.05)
    assert smaller_share(0.99, 0.01) < 0.06


def test_a_rough_mode_gets_real_draws_and_a_smooth_one_the_surrogates():
    def smooth(p):
        left = np.log(0.8) - ((p["a"] + 3) ** 2 + p["b"] ** 2) / (2 * 0.5**2)
        right = np.log(0.2) - ((p["a"] - 3) ** 2 + p["b"] ** 2) / (2 * 0.5**2)
        return np.logaddexp(left, right)

    def rough(p):  # no fit can learn this ripple, and it leaves all masses as they are
        ripple = np.where(np.sin(3e3 * p["b"]) > 0.5, 2.6, 0.2) if p["a"] > 0 else 1.0
        return smooth(p) + np.log(ripple)

    fn, prior = Counted(rough), {"a": stats.uniform(-6, 12), "b": stats.uniform(-6, 12)}
    posterior = infer(black_box(fn, prior))
    Truth(smooth, prior, a=(-6, 6), b=(-4, 4)).check(posterior)
    draws = torch.stack(list(posterior.samples.values()), 1)
    gaps = (draws[:, 0, None] - draws.new_tensor(fn.points)[:, 0]).abs().amin(1)
    assert not posterior.exact
    assert (gaps[draws[:, 0] > 1] < 1e-12).all()
    assert (gaps[draws[:, 0] < -1] > 1e-12).double().mean() > 0.5

"""Regions are found, divided, curbed and dropped, and a rough one is answered by evaluations."""

import math
from types import SimpleNamespace

import pytest
import torch

from torchmc._infer.answer import corrected_answer
from torchmc._infer.check import Check
from torchmc._infer.peak import Peak
from torchmc._infer.screen import Screen
from torchmc._infer.unfound import unfound_share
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
    plain_log_density=lambda rows: rows.log_density,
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


def test_a_rough_region_gets_real_draws_and_a_smooth_one_the_surrogates():
    torch.manual_seed(0)
    atlas = Atlas(MODEL, [region(-8), region(8)])
    table = evaluated(atlas)
    check = Check(refitted(atlas, table, table.points[:0], None))

    def request(points):  # no fit can learn this ripple, which halves the upper region's mass
        values = (-(points - points.new_tensor([0, 8]) * points.sign()).square().sum(1)) / 2
        ripple = torch.where((3e3 * points[:, 0]).sin() > 0.5, 1.4, 0.05).log()
        values += ripple * (points[:, 1] > 0)
        answer = Evaluated(points, values, values[:, None], points[:, :0])
        return SimpleNamespace(points=points, answer=answer, skipped=[])

    check.ask(SimpleNamespace(request=request), 1500)
    answer = corrected_answer(check, 20_000, 5000)
    upper = answer.draws.points[:, 1] > 0
    assert ((answer.sources >= 0) == upper).all()
    assert (answer.verdict.sample.rows.points[answer.sources] == answer.draws.points)[upper].all()
    assert answer.error < answer.verdict.real.error
    assert answer.draws.weights[upper].sum() == pytest.approx(1 / 3, abs=answer.error)
    miss = answer.estimate.log_evidence - math.log(3 * math.pi)
    assert abs(miss) < 4 * answer.estimate.log_evidence_error < 0.15


def test_the_screen_doubts_most_the_points_in_an_unknown_basin():
    centres, widths = ONES.new_tensor([[-4, 0], [4, 0], [1, 4]]), ONES.new_tensor([1, 1, 0.4])

    def rows(points):
        parts = -(torch.cdist(points, centres) / widths).square() / 2
        return Evaluated(points, parts.amax(1), parts, points[:, :0])

    def answered(points):
        yield points
        return rows(points)

    torch.manual_seed(0)
    starts = rows(20 * torch.rand(300, 2, dtype=torch.float64) - 10)
    screen = Screen(SimpleNamespace(model=MODEL, answered=answered))
    peaks = [Peak(centre, 0.0, ONES.diag()) for centre in centres[:2]]
    asked = list(screen.run(starts, peaks, torch.rand(2, 300) + starts.outputs.T[:2]))
    hidden = starts.outputs.argmax(1) == 2
    assert hidden.sum() < 20
    assert hidden[screen.doubts.topk(3).indices].all()  # as many as get a climb
    assert sum(map(len, asked)) < 1.2 * 300


@pytest.mark.parametrize(("place", "share"), [(3, 0.0), (30, 0.5)])
def test_a_region_that_one_climb_found_hints_at_others_only_if_it_stands_apart(place, share):
    torch.manual_seed(0)
    atlas = Atlas(MODEL, [region(0), region(place)])
    peaks = [
        Peak(p.origin, 0.0, ONES.diag(), n) for p, n in zip(atlas.patches, (19, 1), strict=True)
    ]
    starts = SimpleNamespace(tried=ONES[None])
    search = SimpleNamespace(peaks=peaks, starts=starts, num_climbs=20, shortfall=lambda: 0)
    sample = SimpleNamespace(rows=evaluated(atlas))
    verdict = SimpleNamespace(sample=sample, weights=ONES.new_full((150,), 1 / 150))
    assert unfound_share(search, atlas, verdict) == pytest.approx(share)

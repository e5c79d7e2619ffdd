"""Long, thin valleys: where climbs stall in them, and where a surrogate loses them."""

import numpy as np
import pytest
import torch
from scipy import stats

import torchmc as mc
from torchmc._infer import course
from torchmc._infer.climbers import QuasiNewton
from torchmc._infer.ends import End, false_ends
from torchmc._infer.evaluator import Evaluator
from torchmc._infer.model import Model
from torchmc._infer.search import Search
from torchmc._learn.frontier import has_open_end
from torchmc._targets.density import Density


def finished(steps, evaluator):
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value
        evaluator.collect(0)


def test_a_climb_finds_the_top_and_the_widths_of_a_sloppy_peak():
    turn = torch.linalg.qr(torch.randn(8, 8, dtype=torch.float64)).Q
    precision = turn * torch.logspace(0, 6, 8, dtype=torch.float64) @ turn.T
    prior = torch.distributions.Normal(torch.zeros(8, dtype=torch.float64), 1.0)
    target = mc.Target(lambda x: -0.5 * ((x - 1) @ precision * (x - 1)).sum(-1), prior)
    model = Model.of(Density(target, target._space()))
    search = Search(evaluator := Evaluator(model, 5000))
    finished(search.draw(5000), evaluator)
    finished(search.run(5000), evaluator)

    peak = max(search.peaks, key=lambda peak: peak.value)
    root = torch.linalg.cholesky(precision + torch.eye(8))
    top = torch.cholesky_solve(precision.sum(1, keepdim=True), root)[:, 0]
    assert ((model.position(peak.point[None]) - top) @ root).norm() < 0.5
    widths = torch.linalg.svdvals(root.T * model.coordinates.scale @ peak.factor)
    assert widths.tolist() == pytest.approx([1] * 8, rel=0.1)


@pytest.mark.parametrize(("ceiling", "stays"), [(0.0, True), (np.inf, False)])
def test_a_climb_that_knows_the_height_of_peaks_keeps_to_a_small_basin(ceiling, stays):
    def two(x):
        return torch.logaddexp(-((x / 0.02) ** 2).sum(-1) / 2, -((x + 0.4) ** 2).sum(-1) * 40)

    target = mc.Target(two, torch.distributions.Normal(torch.zeros(2, dtype=torch.float64), 1.0))
    model = Model.of(Density(target, target._space()))
    evaluator = Evaluator(model, 100)
    start = model.coordinates.points(torch.full((1, 2), 0.08, dtype=torch.float64))
    climber = QuasiNewton(model, finished(evaluator.answered(start), evaluator))
    climber.ceiling = ceiling
    assert finished(evaluator.served(climber.advance()), evaluator)
    assert (model.position(climber.point[None]).norm() < 0.05) == stays


def test_an_abrupt_end_is_false_only_if_the_valley_goes_on(monkeypatch):
    steepness, turn, checks = 30.0, 0.0, []

    def valley(x):
        cliff = steepness * np.maximum(x[0] - 0.5, 0) ** 2
        floor = 0.3 * x[0] ** 2 + turn * np.maximum(x[0] - 0.5, 0)
        return -0.5 * ((x[1] - floor) / 0.1) ** 2 - cliff

    def noted(check, evaluator):
        checks.append(check)
        return false_ends(check, evaluator)

    def ends():
        evaluator = Evaluator(checks[-1].atlas.model, 1000)
        evaluator.spent = 500
        return finished(false_ends(checks[-1], evaluator), evaluator), evaluator.spent - 500

    monkeypatch.setattr(course, "false_ends", noted)
    assert mc.infer(mc.BlackBox(valley, [stats.norm()] * 2), seed=0, progress=False).converged
    found, cost = ends()
    assert cost > 0 and not found
    steepness = 0.0
    found, _ = ends()
    assert found and (checks[-1].atlas.model.position(found[0].probes)[:, 0] > 0.5).all()

    turn = 2.0  # so that the probes along the surrogate's floor meet a bank
    found, _ = ends()
    ((x, y),) = checks[-1].atlas.model.position(found[0].probes).tolist()
    assert x > 0.5 and y == pytest.approx(0.3 * x**2 + turn * (x - 0.5), abs=0.2)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_resumed_run_remembers_a_false_end(monkeypatch, tmp_path):
    def false_end_at_the_last_call(check, evaluator):
        probes = check.atlas.model.draw_prior(evaluator.left)
        yield from evaluator.answered(probes)
        return [End(0.05, probes[:1], 0.0, None)]

    monkeypatch.setattr(course, "false_ends", false_end_at_the_last_call)
    target = mc.Target(lambda x: -x.square().sum(-1), [stats.norm()] * 2)
    options = {"max_evaluations": 600, "seed": 0, "progress": False, "resume": True}
    for _ in range(2):
        posterior = mc.infer(target, checkpoint=tmp_path / "run", **options)
        assert posterior.error > 0.1 and not posterior.converged


def test_an_end_is_open_while_the_density_is_high_there_and_no_wall_is_known():
    points = torch.randn(5000, 3, dtype=torch.float64)
    deficits, nothing = points.square().sum(1) / 2 - 1.2, points[:0]
    assert not has_open_end(points, deficits, nothing)
    near = points[:, 1] < 1
    assert has_open_end(points[near], deficits[near], nothing)
    assert not has_open_end(points[near], deficits[near], points[~near][:1])


@pytest.mark.parametrize(("narrowing", "from_the_prior"), [(1.0, True), (0.0, False)])
def test_a_region_shrinks_from_the_prior_only_if_the_peaks_hold_too_little(
    narrowing, from_the_prior
):
    def funnel(x):
        rest = torch.distributions.Normal(0.0, (narrowing * x[..., :1]).exp())
        return rest.log_prob(x[..., 1:]).sum(-1) - x[..., 0] ** 2 / 2

    target = mc.Target(funnel, [stats.uniform(-10, 20)] * 10)
    evaluator = Evaluator(Model.of(Density(target, target._space())), 10_000)
    run = course.Course(evaluator, 0.04, False)
    for _ in run.flow():
        if run.atlas is not None:
            break
        evaluator.collect(0)
    widths = [patch.mixture.factors[0].diagonal().min().item() for patch in run.atlas.patches]
    assert (1.0 in widths) == from_the_prior
    assert not run.missing_share(None)

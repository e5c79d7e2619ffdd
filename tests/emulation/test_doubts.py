"""Steps along one parameter show the mass that a surrogate lacks, where it is unsure."""

from types import SimpleNamespace

import torch
from scipy import stats

import torchmc as mc
from torchmc._engine.doubts import doubts_of
from torchmc._engine.model import model_of
from torchmc._targets.density import Density

TARGET = mc.BlackBox(lambda p: 0.0, {"a": stats.uniform(0, 1), "b": stats.norm()})


def doubts(sd_at_the_end):
    """Of a surrogate that rules out `a` over 0.5, and is sure of that up to 0.85."""
    torch.manual_seed(0)
    model = model_of(Density(TARGET, TARGET._space()))

    def a(points):
        return model.values(points)["a"]

    surrogate = SimpleNamespace(
        model=model,
        at=lambda beta: lambda points: model.log_prior(points) - 40 * (a(points) > 0.5),
        sd=lambda points: torch.where(a(points) > 0.85, sd_at_the_end, 1.0),
    )
    draws = model.draw_prior(1000)
    return model, doubts_of(surrogate, draws[a(draws) < 0.5])


def test_a_plateau_that_was_ruled_out_on_weak_grounds_is_measured():
    model, found = doubts(10.0)
    assert (model.values(found.points)["a"] > 0.85).all()
    error = (0.15 * 0.85 / 100) ** 0.5
    assert abs(found.missed(model.log_prior(found.points)) - 0.15) < 3 * error
    assert found.missed(found.predicted + 1) == 0


def test_no_call_is_spent_where_the_surrogate_is_sure():
    assert doubts(1.0)[1] is None

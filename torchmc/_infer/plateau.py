"""Plateaus: where a model does nothing, and the noise or a background explains all the data.

Most climbs end on one, and their agreement says nothing of other modes. But a plateau is a good
place to search from. With the other parameters as they are there, a draw of the ignored ones is
either as likely as the plateau, and needs no climb, or has made the model do something.
"""

from collections.abc import Generator

import torch
from torch import Tensor

from torchmc._infer.model import Model
from torchmc._infer.peak import Peak
from torchmc._learn.evaluated import Evaluated

# Log likelihoods within this many nats of each other are the same but for a solver's error.
_LEVEL = 0.02


def flat_coordinates(model: Model, peak: Peak) -> Generator[Tensor, Evaluated, Tensor]:
    """`[D]` bool: the slow coordinates that can each move a prior sd, and change nothing.

    One way is enough. A coordinate at the plateau's edge may be what keeps the model idle.
    """
    steps = torch.eye(model.dim).to(peak.point)[model.slow]
    steps *= torch.ones_like(peak.point).copysign(peak.point)
    level = is_level(model, peak, (yield peak.point + steps))
    if level.any() and not level.all():
        level[~level] = is_level(model, peak, (yield peak.point - steps[~level]))
    return torch.zeros_like(model.coordinates.periodic).index_put_((model.slow,), level)


def highest_plateau(model: Model, peaks: list[Peak]) -> Peak | None:
    """Of the peaks at which most of the slow coordinates are flat."""
    found = [p for p in peaks if p.flat is not None and 2 * p.flat.sum() > len(model.slow)]
    return max(found, key=lambda peak: peak.value, default=None)


def moved_onto(plateau: Peak, points: Tensor) -> Tensor:
    """`points` `[N, D]`, in those coordinates alone that `plateau` ignores."""
    assert plateau.flat is not None
    return points.where(plateau.flat, plateau.point)


def is_level(model: Model, peak: Peak, rows: Evaluated) -> Tensor:
    """`[N]` bool: whether each row is exactly as likely as `peak`."""
    height = peak.value - model.log_prior(peak.point[None])
    return (rows.log_density - model.log_prior(rows.points) - height).abs() < _LEVEL

"""The members of a hierarchical prior, and the funnel that their spread makes."""

import torch
from torch import Tensor

from torchmc._core.rng import aside
from torchmc._engine.coordinates import Coordinates
from torchmc._engine.structure import NONE, Structure
from torchmc._spaces.conditional import ConditionalSpace
from torchmc._spaces.space import Space

_PRIOR_DRAWS = 200
# A funnel's neck begins at this quantile of the prior of the members' spread.
_NECK = 0.25
# Under the first share of that, members that lie within so many spreads of their centre are sliding
# down it. Under the last, the spread is as good as none.
_DEEP, _HUDDLED, _NIL = 0.3, 0.5, 1e-4
# In prior sds. Outside this range, float64 cannot hold both the spread and what the data say.
_SCALES = 1e-7, 1e4


class Hierarchy:
    """The parameters whose priors refer to others, and to which none refers.

    Attributes:
        columns: `[K]`, theirs. None of them is bounded in `coordinates`.
    """

    def __init__(self, space: ConditionalSpace, coordinates: Coordinates, names: list[str]) -> None:
        self._space, self._coordinates, self._names = space, coordinates, names
        self.columns = torch.tensor(space.columns(names), device=space.device)
        with aside(0, space.device):
            draws = coordinates.points(space.sample_prior(_PRIOR_DRAWS).double())
        self._neck = self.given(draws)[1].quantile(_NECK, dim=0)

    def given(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The members' centres and scales, `[N, K]` each, given the parents in `points`."""
        position = self._coordinates.position(points)[0].to(self._space.dtype)
        centres, scales = self._space.centres_and_scales(self._names, position)
        origin, unit = (part[self.columns] for part in self._coordinates[:2])
        centres, scales = (centres - origin) / unit, scales / unit
        return centres.nan_to_num(0.0, 0.0, 0.0), scales.nan_to_num(1.0, 1.0).clamp(*_SCALES)

    def barrier(self, points: Tensor) -> Tensor:
        """`[N]`, about zero where the members are spread out.

        As their spread shrinks, the density rises without bound, on ever less volume. This takes
        that rise away, so that an optimisation has a top to reach.
        """
        return -(self._neck / self.given(points)[1]).square().log1p().sum(1) / 2

    def has_collapsed(self, points: Tensor) -> Tensor:
        """`[N]` bool, where the density rises as some members' spread shrinks.

        At a mode, they would lie about one spread from their centre.
        """
        centres, scales = self.given(points)
        deep, scores = scales < _DEEP * self._neck, (points[:, self.columns] - centres) / scales
        huddled = (deep * (scores.square() - _HUDDLED**2)).sum(1) < 0
        return huddled | (scales <= (_NIL * self._neck).clamp(min=_SCALES[0])).any(1)

    def subjects(self, structure: Structure | None, fast: Tensor) -> tuple[list[Tensor], Tensor]:
        """The places among `columns` of each subject, and the columns of the population.

        A subject is a block of the simulator, or a `fast` member. The population is all the rest.
        """
        is_fast, blocks = torch.isin(self.columns, fast), torch.zeros_like(self.columns)
        if structure is not None and (structure.of_columns[self.columns] != NONE).any():
            blocks = structure.of_columns[self.columns]
        blocks = blocks.masked_fill(is_fast, NONE)
        groups = [(blocks == block).nonzero()[:, 0] for block in blocks[blocks != NONE].unique()]
        groups += list(is_fast.nonzero())
        every = torch.arange(self._space.dim, device=fast.device)
        return groups, every[~torch.isin(every, self.columns[torch.cat(groups)])]


def hierarchy_of(space: Space, coordinates: Coordinates) -> Hierarchy | None:
    """None unless `space` has members."""
    if isinstance(space, ConditionalSpace) and (names := space.members()):
        return Hierarchy(space, coordinates, names)
    return None

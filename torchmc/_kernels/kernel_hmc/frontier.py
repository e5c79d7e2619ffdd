"""Noticing a tail that the surrogate proposes, and that the chains never enter.

Past the points that it was fitted to, a map goes on along a ridge or down a funnel's neck with
about the right mass, but beside the real one. All proposals to there are rejected, so the draws
end early while R-hat and ESS look well. In a healthy run about one proposal passes the last draw.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchmc._core.state import State
from torchmc._core.stateful import Stateful, keys
from torchmc._kernels.kernel_hmc.scoreboard import FULL, MixtureInfo
from torchmc._spaces.space import Space

# The outermost proposals that are remembered at each end.
_KEPT = 128
# A smaller share of the proposals is no matter, however certain.
_LEAST_SHARE = 0.002
# At the usual rate of acceptance, so many of the proposals would have been accepted.
_SURE = 12


class Frontier(Stateful):
    """At both ends of each coordinate, the last draw and the ordinary proposals beyond it.

    Attributes:
        edges: `[2 D]`, the largest of the states' positions, and of their negatives.
        outermost: `[K, 2 D]`, the same of proposals that had some density. A wall hides no mass.
        totals: `[2]`, how many such proposals were made, and accepted.
    """

    _keys = keys("edges outermost totals")
    edges: Tensor
    outermost: Tensor
    totals: Tensor

    def __init__(self, state: State) -> None:
        super().__init__()
        edges = state.position.new_full((2 * state.position.shape[1],), -math.inf)
        self._keep(edges=edges, outermost=edges[None], totals=edges.new_zeros(2, dtype=torch.long))

    def note(self, new: State, info: MixtureInfo) -> None:
        """Count one step, without waiting for the host."""
        ordinary = (info.kind == FULL) & info.proposed.log_prob.isfinite()
        offers = _both_ways(info.proposed.position).where(ordinary[:, None], -math.inf)
        offers = torch.cat([self.outermost, offers])
        self.outermost = offers.topk(min(_KEPT, len(offers)), 0, sorted=False).values
        self.edges = self.edges.maximum(_both_ways(new.position).amax(0))
        self.totals = self.totals + torch.stack([ordinary, ordinary & info.accepted]).sum(1)

    def open_end(self, expected: float) -> int | None:
        """An end past which `expected` proposals should have been accepted, if there is one."""
        made, accepted = self.totals.tolist()
        count, end = (self.outermost > self.edges).sum(0).max(0)
        enough = count >= min(_LEAST_SHARE * made, _KEPT) and count * accepted > expected * made
        return int(end) if enough else None

    def warnings(self, space: Space) -> Iterator[str]:
        if (end := self.open_end(_SURE)) is None:
            return
        side, column = divmod(end, space.dim)
        name = next(k for k, s in space.sites.items() if column in range(space.dim)[s.columns])
        yield (
            f"The draws may miss a tail, the neck of a funnel or the end of a ridge: many "
            f"proposals went past the {('highest', 'lowest')[side]} draw of {name!r} (coordinate "
            f"{column}), and none was accepted. Raise max_evaluations or num_warmup, or use "
            "parameters in which the posterior is straighter, such as non-centred ones."
        )


def _both_ways(position: Tensor) -> Tensor:
    return torch.cat([position, -position], 1)

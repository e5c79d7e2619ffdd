"""The share of the mass in modes that no climb has reached."""

import torch
from torch import Tensor

from torchmc._infer.estimate import Verdict
from torchmc._infer.search import Search
from torchmc._infer.starts import FEWEST_CLIMBS
from torchmc._learn.atlas import Atlas

# A region adjoins others if at this share of its mass they have this chance of having drawn it.
_BORDER, _REACH = 0.1, 0.05


def unfound_share(search: Search, atlas: Atlas, verdict: Verdict | None) -> float:
    """Good and Turing's estimate: the share of the regions that only one climb has found."""
    # A search that the budget cut short says little, even if its few climbs agree.
    if search.num_climbs < FEWEST_CLIMBS * (2 if search.shortfall() > 0 else 1):
        return 2 / (2 + search.num_climbs)
    lonely = _hits(search, atlas) < 2
    if verdict is not None and lonely.any():
        # One that adjoins a sure region is no lucky find, since that would have grown into it.
        claims = atlas.log_joint(verdict.sample.rows.points).softmax(0)
        masses = claims * verdict.weights
        lonely &= masses @ (claims[~lonely].sum(0) > _REACH).to(masses) <= _BORDER * masses.sum(1)
    return atlas.log_masses.softmax(0)[lonely].sum().item()


def _hits(search: Search, atlas: Atlas) -> Tensor:
    """`[G]`, how many climbs have ended in each region."""
    points = torch.cat([search.starts.tried[:0], *(peak.point[None] for peak in search.peaks)])
    owners = atlas.log_joint(points).argmax(0).tolist()
    hits = [
        sum(
            peak.hits
            for number, (peak, owner) in enumerate(zip(search.peaks, owners, strict=True))
            if number in patch.peaks or (index == owner and peak.value > patch.floor)
        )
        for index, patch in enumerate(atlas.patches)
    ]
    return points.new_tensor(hits)

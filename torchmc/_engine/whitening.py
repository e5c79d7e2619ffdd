"""Coordinates in which as much of a prior as possible is exactly standard normal."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch import distributions as dist
from torch.special import ndtr, ndtri

from torchmc._core.supports import unwrapped
from torchmc._priors import cdf, icdf
from torchmc._spaces.space import Site, Space

# A regression learns little of further directions among them from a few thousand calls.
MOST_RANK = 40
# A normal's distribution function rounds to one beyond this many sds.
_REACH = 8.0


class _Margins:
    """Independent entries, through their quantiles."""

    def __init__(self, site: Site) -> None:
        assert site.prior is not None
        self.prior = site.prior

    def values(self, normal: Tensor) -> Tensor:
        return icdf(self.prior, ndtr(normal.clamp(-_REACH, _REACH)))

    def normal(self, values: Tensor) -> Tensor:
        return ndtri(cdf(self.prior, values).double()).clamp(-_REACH, _REACH)


class _Gaussian:
    """A correlated Gaussian, or a function of one, such as a log-normal field."""

    def __init__(self, base: dist.MultivariateNormal, transforms: list[dist.Transform]) -> None:
        self.mean, self.root = base.loc.double(), base.scale_tril.double()
        self.transform = dist.ComposeTransform(transforms)

    def values(self, normal: Tensor) -> Tensor:
        return self.transform(self.mean + (self.root @ normal.movedim(0, -1)).movedim(-1, 0))

    def normal(self, values: Tensor) -> Tensor:
        offsets = (self.transform.inv(values) - self.mean).movedim(0, -1)
        return torch.linalg.solve_triangular(self.root, offsets, upper=False).movedim(-1, 0)


def _map_of(site: Site, like: Tensor) -> _Gaussian | _Margins | None:
    base, transforms = unwrapped(site.prior), list[dist.Transform]()
    while isinstance(base, dist.TransformedDistribution):
        base, transforms = unwrapped(base.base_dist), base.transforms + transforms
    if base is None or site.period is not None or site.shape != site.free_shape:
        return None
    if isinstance(base, dist.MultivariateNormal | dist.LowRankMultivariateNormal):
        return _Gaussian(base, transforms)  # type: ignore[arg-type]
    try:
        margins = _Margins(site)
        margins.normal(margins.values(like.new_zeros(1, *site.shape)))
    except NotImplementedError:
        return None
    return margins


class Whitening:
    """Maps the sites of `space` that allow it, except those that are `kept`.

    Attributes:
        names: Those sites.
        columns: `[W]`, their places in a position.
    """

    def __init__(self, space: Space, kept: Iterable[str]) -> None:
        like = torch.empty(0, dtype=torch.float64, device=space.device)
        sites = {name: site for name, site in space.sites.items() if name not in kept}
        maps = {name: _map_of(site, like) for name, site in sites.items()}
        self._parts = [(sites[name], found) for name, found in maps.items() if found is not None]
        self.names = [name for name, found in maps.items() if found is not None]
        every = range(space.dim)
        self.columns = like.new_tensor([c for s, _ in self._parts for c in every[s.columns]]).long()

    def position(self, normal: Tensor) -> Tensor:
        """`[N, W]`, from standard normal coordinates to those columns of a position."""
        blocks = normal.split([site.shape.numel() for site, _ in self._parts], 1)
        free = [
            site.transform.inv(found.values(block.reshape(len(block), *site.shape)))
            for (site, found), block in zip(self._parts, blocks, strict=True)
        ]
        return torch.column_stack([part.reshape(len(normal), -1) for part in free]).double()

    def normal(self, position: Tensor) -> Tensor:
        """`[N, W]`, from whole positions `[N, D]`."""
        parts = [found.normal(site.constrain(site.free(position))) for site, found in self._parts]
        return torch.column_stack([part.reshape(len(position), -1) for part in parts])

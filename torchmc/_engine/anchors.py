"""Where to linearise the emulated outputs, so that implicit maps cover all of a posterior.

A population can lose an arm of a thin sheet for good. So draws from the prior are moved onto the
sheet too, which costs no call, and a map is added wherever the proposal is most lacking, as in
incremental mixture importance sampling (Raftery and Bao, 2010).
"""

import math

import torch
from torch import Tensor

from torchmc._core.linalg import positive_definite
from torchmc._engine.adaptation import Proposal
from torchmc._engine.coordinates import TURN
from torchmc._engine.emulator import Emulator
from torchmc._engine.implicit import NEGLIGIBLE, Implicit, Maps
from torchmc._engine.mixture import gaussians
from torchmc._engine.surrogate import Surrogate

# Possible anchors from the population, and from the prior.
_OWN, _PROJECTED = 64, 128
_PROJECTION_STEPS, _LONGEST_STEP = 15, 0.7
_MOST_MAPS = 20
# A map is added where a draw would weigh this many nats more than usual.
_LACKING = 2.5
_SAFE_SHARE = 0.3


def cover(surrogate: Surrogate, population: Tensor, beta: float, safe: Proposal) -> Implicit | None:
    """Maps for what `safe` lacks of the tempered surrogate, of which `population` are draws."""
    if not surrogate.model.has_outputs:
        return None
    owners, maps = surrogate.partition(population), dict[int, Maps]()
    for number, emulator in enumerate(surrogate.emulators):
        typical = population[owners == number]
        share = len(typical) / len(population)
        if share * _MOST_MAPS < 1:
            continue
        own, problem = typical[: math.ceil(share * _OWN)], Linearisation(emulator, typical, beta)
        points = torch.cat([own, problem.projected(typical[-math.ceil(share * _PROJECTED) :])])
        values = surrogate.at(beta)(points)
        usable = values.isfinite() & (surrogate.partition(points) == number)
        if count := int(usable[: len(own)].sum()):
            points, values = points[usable], values[usable]
            found = problem.maps(points)
            chosen = _choose(found, points, values, safe, count, round(share * _MOST_MAPS))
            maps |= {number: found.take(chosen)} if len(chosen) else {}
    if not maps:
        return None
    log_share = math.log((1 - _SAFE_SHARE) / sum(len(part.gains) for part in maps.values()))
    maps = {k: part.with_shares(part.laws.log_shares + log_share) for k, part in maps.items()}
    return Implicit(surrogate, maps, safe)


def _choose(
    maps: Maps, points: Tensor, values: Tensor, safe: Proposal, count: int, most: int
) -> Tensor:
    """Rows of `maps`, which are anchored at `points`. The first `count` of those are typical."""
    every, covered = torch.arange(len(points), device=points.device), safe.log_prob(points)
    own = maps.laws.log_joint(points).diagonal()
    cap, rows = own + math.log(NEGLIGIBLE) - _LACKING, list[int]()
    while len(rows) < most:
        usual = (values - covered.maximum(own))[:count].median()
        excess = (values - covered.logaddexp(cap)).index_fill(0, every[rows], -math.inf) - usual
        if not excess.max() > _LACKING:
            break
        rows.append(int(excess.argmax()))
        one = maps.take(every[rows[-1:]])
        (images,), (logs,) = one.forward(points)
        near = (logs > covered).nonzero()[:, 0]
        near = near[one.reaches(0 * near, images[near], points[near])]
        covered[near] = logs[near]
    return every[rows]


class Linearisation:
    """Gauss-Newton approximations of the posterior at `beta`, of which `typical` are draws."""

    def __init__(self, emulator: Emulator, typical: Tensor, beta: float) -> None:
        self._emulator, self._model, self._beta = emulator, emulator.model, beta
        both = torch.cat([emulator.linearised(typical[:_PROJECTED])[0], typical[:_PROJECTED]], 1)
        self._steps = (both.std(0, correction=0) / 10).clamp(1e-9, 0.01)

    def _expansion(self, points: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient `[K, Z]` and curvature `[K, Z, Z]` in `codes` and `points` side by side.

        A Gaussian of the same width stands in for a flat prior.
        """
        model, flat = self._model, self._model.coordinates.bounded
        inward = 1 - 2.0 * (flat & (points > TURN / 2))
        steps = self._steps * torch.cat([torch.ones_like(codes), inward], 1)
        stencil = torch.cat([codes, points], 1)[:, None] + torch.cat(
            [0 * steps[:, None], steps.diag_embed()], 1
        )
        parts = []
        for part in stencil.flatten(0, 1).split(2**19 // len(self._emulator.encoding.centre) + 1):
            with torch.enable_grad():
                codes, points = part.requires_grad_().split([codes.shape[1], model.dim], 1)
                prior, likelihood = model.terms(points, self._emulator.encoding.decode(codes))
                total = (
                    prior
                    + self._beta * likelihood
                    - (points - TURN / 2).square() @ flat.to(prior) / 2
                )
                parts.append(torch.autograd.grad(total.nan_to_num(0.0, 0.0, 0.0).sum(), part)[0])
        slopes = torch.cat(parts).view_as(stencil).nan_to_num(0.0, 0.0, 0.0).clamp(-1e100, 1e100)
        scaled = positive_definite((slopes[:, :1] - slopes[:, 1:]) * steps[:, None], 0.0)
        return slopes[:, 0], scaled / (steps[:, None] * steps[..., None])

    def maps(self, anchors: Tensor) -> Maps:
        """One at each of `anchors`, with a share of 1."""
        model, (codes, slopes) = self._model, self._emulator.linearised(anchors)
        gradients, curvatures = self._expansion(anchors, codes)
        eye, size = torch.eye(model.dim).to(anchors), codes.shape[1]
        chain = torch.cat([eye[:, model.slow] @ slopes, eye.expand(len(anchors), -1, -1)], 2)
        precisions = positive_definite(chain @ curvatures @ chain.mT, 0.25)
        pulls = chain @ torch.cat([gradients[..., None], curvatures[..., :size]], 2)
        steps, gains = torch.linalg.solve_ex(precisions, pulls).result.mT.split([1, size], 1)
        offsets = codes - (anchors[:, None, model.slow] @ slopes)[:, 0]
        laws = gaussians(anchors + steps[:, 0], precisions)
        return Maps(self._emulator, laws, offsets, slopes, gains).with_shares(0 * laws.log_shares)

    def projected(self, typical: Tensor) -> Tensor:
        """Draws from the prior, each moved by short steps to the outputs of one of `typical`."""
        model, wanted = self._model, self._emulator.linearised(typical)[0]
        size, slow, points = wanted.shape[1], model.slow, typical.clone()
        metric = self._expansion(typical[:8], wanted[:8])[1].mean(0)[:size, :size]
        points[:, slow] = model.draw_prior(len(typical))[:, slow]
        for _ in range(_PROJECTION_STEPS):
            codes, slopes = self._emulator.linearised(points)
            pulls = slopes @ metric
            matrices = pulls @ slopes.mT + torch.eye(len(slow)).to(pulls)
            steps = torch.linalg.solve_ex(matrices, pulls @ (wanted - codes)[..., None]).result
            steps = steps[..., 0].nan_to_num(0.0, 0.0, 0.0)
            before = points.clone()
            points[:, slow] += steps * (_LONGEST_STEP / steps.norm(dim=1)[:, None]).clamp(max=1)
            walled = points.clamp(before / 4, TURN - (TURN - before) / 4)
            points = walled.where(model.coordinates.flat, points)
        return model.coordinates.wrapped(points)

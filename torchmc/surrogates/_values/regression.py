"""Kernel ridge regression on log density values."""

import math
import os

import torch
from torch import Tensor, nn

from torchmc._checks import check_int
from torchmc.surrogates._base import Surrogate
from torchmc.surrogates._values.least_squares import LeastSquares, Solution
from torchmc.surrogates._values.terms import Bends, Gaussian, Polynomial, Quadratic, Radial, Term

_MAX_QUADRATIC = 8000
_EXACT = 0.02


def P(name, default):
    return float(os.environ.get(name, default))


def quadratic_size(dim: int) -> int:
    return (dim + 1) * (dim + 2) // 2


def relevance(values: Tensor, level: float, dim: int, at_least: int) -> tuple[Tensor, float]:
    deficit = (level - values).clamp(min=0)
    rank = min(at_least, max(1, int(0.9 * len(values))))
    depth = max(P("S0", 1) * (2 + math.sqrt(dim)), deficit.kthvalue(rank).values.item())
    return deficit / depth, depth


class ValueRegression(Surrogate):
    _uses_values = True

    def __init__(self, *, max_centres: int = int(P("MC", 500))) -> None:
        super().__init__()
        self.max_centres = check_int("max_centres", max_centres)
        empty = torch.empty(0, dtype=torch.float64)
        self._keep(error=math.nan, _active=[], _width=2.0, _info="")
        self._keep(**dict.fromkeys("_centre _whitening _low _high _pull _bending".split(), empty))
        self._quadratic = Quadratic()
        self._terms = nn.ModuleDict({t.__name__: t() for t in (Bends, Radial, Polynomial, Gaussian)})

    def _fit(self, points, values):
        self._bending, self._width, self._dim = points.new_empty(0), 2.0, 0
        level = values[values.isfinite()].quantile(0.75).item()
        for _ in range(3):
            self._refit(points, values, level)

    def _refit(self, points: Tensor, values: Tensor, level: float) -> None:
        finite = values.isfinite()
        points, values = points[finite], values[finite]
        count, dim = points.shape
        size = quadratic_size(dim)
        full = size <= _MAX_QUADRATIC and count >= 1.15 * size + 4
        depths, depth = relevance(values, level, dim, int(1.5 * (size if full else 2 * dim)) + 10)
        if self.fitted and P("HINGE", 0):
            hole = (depths > 3) & (self._log_density(points) + self._level > level - 3 * depth)
            depths = torch.where(hole, 3.0, depths)
            values = torch.where(hole, level - 3 * depth, values)
        keep = depths < 30
        points, values, depths = points[keep], values[keep] - level, depths[keep]
        self._level = level
        weights = (1 + depths.square()) ** -P("WP", 2)
        centre = weights @ points / weights.sum()
        deviation = points - centre
        covariance = (deviation.T * weights) @ deviation / weights.sum()
        sd = covariance.diagonal().sqrt()
        sd = torch.where(sd > 1e-14 * centre.abs(), sd, 1.0)
        identity = torch.eye(dim).to(points)
        correlation = covariance / sd / sd[:, None] + 1e-12 * identity if full else identity
        spectrum, rotation = torch.linalg.eigh(correlation)
        spectrum = spectrum.clamp(min=1e-14)
        axes = rotation * spectrum.sqrt() @ rotation.T
        whitening = (rotation * spectrum.rsqrt() @ rotation.T) / sd[:, None]
        white = deviation @ whitening
        core = white[depths <= 1]

        pairs = torch.triu_indices(dim, dim) if full else torch.arange(dim).expand(2, -1)
        quadratic = Quadratic(pairs.to(points.device))
        base = LeastSquares.of(quadratic.features(white), values, weights)
        base_terms: list[Term] = []
        best, best_terms = base.solve(), []
        log = [f"n={len(white)} q={best.error:.3f}"]

        def better(a: Solution, b: Solution) -> bool:
            return a.error < 0.97 * b.error - 0.002

        def spare() -> int:
            return int(weights.sqrt().sum()) - base.basis.shape[1]

        for make in (
            lambda: Radial(dim * torch.tensor([0.1, 0.4, 1.6]).to(white)),
            lambda: Bends.along(axes, core, max(2, min(8, spare() // (8 * dim)))),
        ):
            term = make()
            if best.error < _EXACT or spare() < 2 * term.size():
                continue
            features = term.features(white)
            solution = base.solve_with(features)
            log.append(f"{type(term).__name__[0]}={solution.error:.3f}")
            if better(solution, best):
                best, best_terms = solution, [*base_terms, term]
                wider = base.extended(features)
                if wider.solve().error < 1.05 * best.error:
                    base, base_terms = wider, best_terms

        if best.error >= _EXACT and spare() >= 30 and base.basis.shape[1] < 2000:
            unwhiten = axes * sd  # raw = white @ unwhiten
            bending = unwhiten @ self._bending @ unwhiten.T if len(self._bending) else identity
            generator = torch.Generator().manual_seed(count)
            luck = torch.empty(len(white), dtype=torch.float64).exponential_(generator=generator).to(white)

            def kernel(kind, width, number):
                e, v = torch.linalg.eigh(bending)
                e = (e / e[-1]).clamp(min=1e-12) ** P("ME", 0.5) + P("MF", 0.001)
                metric = v * (e / e.sum()) @ v.T
                radius = (white @ metric * white).sum(1)
                centres = white[(weights.sqrt() * (1 + radius) / luck).topk(number).indices]
                term = kind(centres, metric / width**2)
                solution = base.solve_with(term.features(white))
                log.append(f"{kind.__name__[0]}{width:.1f}/{number}={solution.error:.3f}")
                return solution, term, kind, width

            most = min(self.max_centres, int(0.6 * spare()))
            few = min(int(P("FEW", 160)), most)
            trials = [kernel(Polynomial, 1.5, few)] + [kernel(Gaussian, self._width * f, few) for f in (0.7, 1.4)]
            self._width = min(max(min(trials[1:], key=lambda t: t[0].error)[3], 0.4), 5.0)
            top = min(trials, key=lambda t: t[0].error)

            def bend(trial):
                solution, term = trial[:2]
                term.assign(solution.coefficients[-term.size() :])
                sub = core[-1000:]
                slope = term.add_gradient(torch.zeros_like(sub), sub)
                if base_terms and P("BB", 1):
                    rest = solution.coefficients[quadratic.size() :]
                    for other in base_terms:
                        rest = other.assign(rest)
                        other.add_gradient(slope, sub)
                design = torch.cat([torch.ones_like(sub[:, :1]), sub], 1)
                slope = slope - design @ torch.linalg.solve(design.T @ design + 1e-9 * torch.eye(dim + 1).to(sub), design.T @ slope)
                return slope.T @ slope / len(sub) + 1e-300 * identity

            for _ in range(int(P("IT", 1))):
                old, bending = bending, bend(top)
                trial = kernel(top[2], top[3], few)
                if trial[0].error < top[0].error:
                    top = trial
                elif trial[0].error > 1.05 * top[0].error:
                    bending = old
                    break
            if most > 1.3 * few and top[0].error >= _EXACT and top[0].error < 1.02 * best.error:
                for kind in {top[2]: 0, Polynomial: 0} if math.comb(dim + 4, 4) < 1.1 * most + size and top[0].error < 2 * trials[0][0].error and P("PB", 1) else [top[2]]:
                    trial = kernel(kind, 1.5 if kind is Polynomial else top[3], most)
                    if better(trial[0], top[0]):
                        top = trial
            self._bending = whitening @ bend(top) @ whitening.T
            if better(top[0], best):
                best, best_terms = top[0], [*base_terms, top[1]]

        rest = quadratic.assign(best.coefficients)
        for term in best_terms:
            rest = term.assign(rest)
            self._terms[type(term).__name__] = term
        self._active = [type(term).__name__ for term in best_terms]
        self._quadratic, self.error, self._dim = quadratic, best.error, dim
        self._centre, self._whitening = centre, whitening
        seen = white[depths <= 2]
        low, high = seen.amin(0), seen.amax(0)
        margin = (high - low).clamp(min=1.0) / 2 * min(2.0, P("MG", 0.2) + 0.03 / max(best.error, 1e-9))
        self._low, self._high = low - margin, high + margin
        self._pull = P("PULL", 12) / (self._high - self._low)
        self._info = " ".join(log) + f" {self._active}"

    def _log_density(self, points: Tensor) -> Tensor:
        white = (points - self._centre) @ self._whitening
        inside = white.clamp(self._low, self._high)
        total = self._quadratic.value(inside) - (white - inside).abs() @ self._pull
        for name in self._active:
            total = total + self._terms[name].value(inside)
        return total

    def _gradient(self, points: Tensor) -> Tensor:
        white = (points - self._centre) @ self._whitening
        inside = white.clamp(self._low, self._high)
        total = self._quadratic.gradient(inside)
        for name in self._active:
            total = self._terms[name].add_gradient(total, inside)
        total = torch.where(white == inside, total, self._pull.copysign(inside - white))
        return total @ self._whitening.T

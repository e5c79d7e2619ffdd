"""What calls return in one part of the space, learned from the table."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from torchmc._engine.blocks import BlockRegression
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.model import Model
from torchmc._engine.regression import (
    MOST_SLACK,
    NetworkRegression,
    ProcessRegression,
    Regression,
    SlopeRegression,
    Training,
    carried_over,
    fit_classifier,
)
from torchmc.surrogates._emulators.network import Network, new_network

# A fit is trusted this share of its rows' range beyond them. Further out, where its error may be
# a nat, its density falls as the square of the distance to this power.
_MARGIN, _CAUTION = 0.15, 4.0
_BLOCK, _SLOPE_BLOCK = 256, 16

# One Gaussian process, without slopes or with; one network; or a process for each block of outputs.
Method = Literal["process", "slopes", "network", "blocks"]


class Focus(NamedTuple):
    """Where a fit has to be good.

    Attributes:
        points: `[N, D]`, draws from the tempered posterior as it is now known.
        level: A row matters if its log likelihood is above this.
        recent: `[n]` bool, the table's rows that were drawn as plausible at about this temperature.
        beta: The inverse temperature.
    """

    points: Tensor
    level: float
    recent: Tensor
    beta: float


class Emulator:
    """A regression of results, and a classifier of the calls that fail.

    Args:
        log_likelihood: `[N]`, of the table's rows.
        rows: Those to learn from, of which some must have results.
        earlier: A fit whose network this one goes on from.

    Attributes:
        misses: `[n]`, the errors in the log likelihood at rows that matter and were held out.
    """

    def __init__(
        self,
        model: Model,
        table: Evaluated,
        log_likelihood: Tensor,
        rows: Tensor,
        focus: Focus,
        method: Method,
        earlier: "Emulator | None" = None,
    ) -> None:
        self.model = model
        failed, rows = rows[table.failed[rows]], rows[~table.failed[rows]]
        heights = log_likelihood[rows]
        # However few rows are high enough, the best of them show the way up.
        least = heights.topk(min(len(rows), model.least_design)).values[-1].item()
        matters = heights >= min(focus.level, least)
        self.encoding = model.encoding(table.take(rows), matters.to(heights))
        blocks = model.blocks if method == "blocks" else None
        if blocks:
            self.encoding, ranks = self.encoding.in_blocks(table.outputs[rows], blocks.of_outputs)
        targets = self.encoding.encode(table.outputs[rows])
        radii = targets.norm(dim=1)
        slack = (radii / radii[matters].quantile(0.9).clamp(min=1e-9) - 1).clamp(min=0)
        slack = slack * (heights < heights[matters].median())
        kept = self._choose(slack, matters | focus.recent[rows], method)
        slopes = None
        if method == "slopes":
            kept, slopes = self._with_slopes(table, rows, kept, slack + ~focus.recent[rows])
        features = model.features(table.points[rows[kept]])
        groups = torch.ones_like(features[:1], dtype=torch.bool)
        if blocks:
            groups = blocks.inputs(model.slow)
            groups = torch.cat([groups, groups[:, model.coordinates.periodic[model.slow]]], 1)
        self._whiten(model.features(focus.points), features[matters[kept]], groups)
        data = Training(self._white(features), targets[kept], slack[kept], rows[kept])
        self.regression: Regression
        if blocks:
            wanted = (matters | focus.recent[rows])[kept]
            self.regression = BlockRegression(data, wanted, groups.sum(1).tolist(), ranks)
        elif method == "network":
            self.regression = self._network(data, table, earlier)
        elif slopes is not None:
            self.regression = SlopeRegression(data, torch.linalg.solve(self._whitening, slopes))
        else:
            self.regression = ProcessRegression(data)
        low, high = data.inputs.aminmax(dim=0)
        self._middle, self._range = (high + low) / 2, (high - low).clamp(min=1e-9)
        if model.has_outputs:
            # A thin valley leaves its rows' range at the first bend, where outputs go on smoothly.
            gains = self._whitening.norm(dim=0)
            self._range = self._range.maximum(gains * (self._range / gains).max() / 2)
        self._calibrate(table, log_likelihood, data, matters[kept], focus)
        probes = self._middle + 2 * (data.inputs[-50:] - self._middle)
        outside = self._nats * self.regression.variance(probes).max().sqrt().item()
        self._caution = _CAUTION * min(outside, 1.0)
        self._classifier = self._classify(table.points[failed], data.inputs)

    def _choose(self, slack: Tensor, wanted: Tensor, method: Method) -> Tensor:
        """A process takes the rows that are wanted, and as many again from the nearest others."""
        usable = ((slack < MOST_SLACK) | (method == "blocks")).nonzero()[:, 0]
        if method == "network":
            return usable
        count = min(2 * int(wanted.sum()) + self.model.least_design, ProcessRegression.most_rows)
        count = BlockRegression.most_rows if method == "blocks" else count
        ages = torch.linspace(1, 0, len(slack)).to(slack) * torch.rand_like(slack)
        order = (torch.where(wanted, 0.0, 2 + slack) + ages)[usable].argsort()
        return usable[order[:count]].sort().values

    def _with_slopes(
        self, table: Evaluated, rows: Tensor, kept: Tensor, ranks: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """`kept`, led by those of low `ranks`, and the slopes `[K, F, R]` of its first K."""
        model, most = self.model, SlopeRegression.most_slopes(len(self.model.slow))
        kept = kept[(ranks + torch.rand_like(ranks) / 2)[kept].argsort()]
        parts = [table.take(part) for part in rows[kept[:most]].split(_SLOPE_BLOCK)]
        slopes = torch.cat([self.encoding.encode_slopes(p.outputs, model.slopes(p)) for p in parts])
        known = slopes.isfinite().flatten(1).all(1)
        first = kept[:most][known]
        slopes = model.coordinates.unchained(table.points[rows[first]], model.slow, slopes[known])
        return torch.cat([first, kept[:most][~known], kept[most:]]), slopes if len(first) else None

    def _whiten(self, typical: Tensor, features: Tensor, groups: Tensor) -> None:
        """Each of the `groups` `[B, F]` of features apart, with their results side by side."""
        if len(typical) < 5 * features.shape[1]:
            typical = torch.cat([typical, features])
        self._origin, parts = typical.mean(0), []
        for group in groups:
            offsets = (typical - self._origin)[:, group]
            _, sizes, turn = torch.linalg.svd(
                offsets, full_matrices=len(offsets) < offsets.shape[1]
            )
            sizes = pad(sizes, (0, len(turn) - len(sizes))) / len(typical) ** 0.5
            parts.append(turn.new_zeros(len(group), len(turn)))
            parts[-1][group] = turn.T / sizes.clamp(min=1e-9 * sizes[0] + 1e-100)
        self._whitening = torch.cat(parts, 1)

    def _white(self, features: Tensor) -> Tensor:
        return (features - self._origin) @ self._whitening

    def _network(self, data: Training, table: Evaluated, earlier: "Emulator | None") -> Regression:
        if earlier is None or not isinstance(earlier.regression, NetworkRegression):
            width = data.targets.shape[1] if self.model.has_outputs else None
            return NetworkRegression(data, new_network(data.inputs, width))
        linear = torch.linalg.inv(self._whitening) @ earlier._whitening
        inputs = torch.cat([linear, earlier._white(self._origin[None])])
        weights = (1 + data.slack[:, None]) ** -2
        old = pad(earlier.encoding.encode(table.outputs[data.rows]), (0, 1), value=1.0) * weights
        gram = old.T @ old
        gram.diagonal().add_(1e-9 * gram.trace())
        targets = torch.linalg.solve(gram, old.T @ (data.targets * weights))
        start = carried_over(earlier.regression.network, inputs, targets)
        return NetworkRegression(data, start, earlier.regression.next_decay)

    def _calibrate(
        self,
        table: Evaluated,
        log_likelihood: Tensor,
        data: Training,
        matters: Tensor,
        focus: Focus,
    ) -> None:
        """Find the nats of error that go with a unit of the regression's sd."""
        fit = self.regression
        rows = data.rows[fit.tested]
        outputs = self.encoding.decode(data.targets[fit.tested] - fit.residuals)
        real = log_likelihood[rows]
        found = self.model.terms(table.points[rows], outputs)[1].nan_to_num(-math.inf)
        # Far below the level, all that matters is to be below it.
        floor = focus.level - self.model.dim / focus.beta
        misses = (found.clamp(min=floor) - real.clamp(min=floor)).abs().nan_to_num(0.0)
        misses = misses.clamp(max=10 / focus.beta)
        # The differences of an optimisation predict each other too well.
        fair = matters[fit.tested] & focus.recent[rows]
        fair = fair if fair.sum() >= 5 else matters[fit.tested]
        self.misses = misses[fair | focus.recent[rows]]
        misses = (found - real).abs().nan_to_num(0.0, math.inf).clamp(max=10 / focus.beta)
        ratio = misses[fair].mean() / fit.variances[fair].sqrt().mean()
        self._nats = (ratio * math.sqrt(math.pi / 2)).nan_to_num(1e9, 1e9).item()

    def _classify(self, failures: Tensor, successes: Tensor) -> Network | None:
        inputs = self._white(self.model.features(failures))
        inputs = inputs[self._beyond(inputs) < 2 * _MARGIN]
        if not len(inputs):
            return None
        every = torch.cat([successes, inputs])
        return fit_classifier(every, torch.arange(len(every), device=every.device) < len(successes))

    def _beyond(self, inputs: Tensor) -> Tensor:
        return ((inputs - self._middle).abs() / self._range - 0.5).clamp(min=0).norm(dim=1)

    def predict(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The results `[N, M]`, the log chance of success, and a penalty for extrapolating."""
        inputs = self._white(self.model.features(points))
        excess = (self._beyond(inputs) / _MARGIN - 1).clamp(min=0)
        penalty = self._caution * excess.square().log1p()
        success = 0 * penalty
        if self._classifier is not None:
            success = logsigmoid(self._classifier(inputs)[:, 0]).clamp(min=-30)
        return self.encoding.decode(self.regression.mean(inputs)), success, penalty

    def linearised(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The codes of the outputs `[N, R]`, and their slopes `[N, S, R]` in the slow columns."""
        parts = self._white(self.model.features(points)).split(_BLOCK)
        codes, slopes = map(torch.cat, zip(*map(self.regression.linearised, parts), strict=True))
        slopes = self._whitening @ slopes
        return codes, self.model.coordinates.chained(points, self.model.slow, slopes)

    def sd(self, points: Tensor) -> Tensor:
        """`[N]`, the predictive sd of the log likelihood."""
        inputs = self._white(self.model.features(points))
        return self._nats * self.regression.variance(inputs).sqrt()

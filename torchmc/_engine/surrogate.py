"""The surrogate posterior: the true prior and likelihood on emulated results."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchmc._engine.adaptation import Wide
from torchmc._engine.emulator import Emulator, Focus, Method
from torchmc._engine.evaluated import Evaluated
from torchmc._engine.model import Model
from torchmc._engine.optimiser import Optimum

_MAX_PARTS = 32
# A network is tried from this many recent rows; with fewer, a process has always been better.
_NETWORK_ROWS = 200
# A kind of fit that has lost is tried again when those rows have grown by this factor.
_RETRY = 1.5
# A mean error in nats at which no other kind of fit could save a call.
_GOOD_ENOUGH = 0.02
# Numbers held at once by a batch of emulated outputs.
_BLOCK = 2**19

# Whether each mode has an emulator of its own, and their method.
_Kind = tuple[bool, Method]


class Terms(NamedTuple):
    """The parts `[N]` of a surrogate's log density."""

    log_prior: Tensor
    log_likelihood: Tensor
    log_success: Tensor
    log_wide: Tensor

    def tempered(self, beta: float) -> Tensor:
        """Hot draws also reach into the prior's tails, and across the edge of where calls fail."""
        total = self.log_prior + self.log_likelihood + self.log_success
        if beta < 1:
            total = (self.log_prior + self.log_wide) / 2 + beta * self.log_likelihood
            total = total + self.log_success / 3
        return total.nan_to_num(-math.inf, -math.inf, -math.inf)


class Partition:
    """Gives each point to the mode whose Laplace approximation, as a t law, is highest there.

    It looks at the slow columns, unless it is given other `columns`.
    """

    def __init__(
        self, model: Model, modes: Sequence[Optimum], columns: Tensor | None = None
    ) -> None:
        self._model, self._modes = model, modes
        self._columns = slow = model.slow if columns is None else columns
        covariances = [torch.linalg.inv(mode.precision)[slow][:, slow] for mode in modes]
        self._roots = []
        for covariance in covariances:
            sizes, turn = torch.linalg.eigh(covariance)
            self._roots.append(turn * sizes.clamp(min=1e-15 * sizes[-1]).rsqrt())

    def __len__(self) -> int:
        return max(len(self._modes), 1)

    def __call__(self, points: Tensor) -> Tensor:
        if len(self) == 1:
            return torch.zeros_like(points[:, 0], dtype=torch.long)
        slow, scores = self._columns, []
        for mode, root in zip(self._modes, self._roots, strict=True):
            offsets = self._model.coordinates.offsets(points, mode.point)[:, slow]
            tails = ((offsets @ root).square().sum(1) / (len(slow) + 2)).log1p()
            scores.append(torch.linalg.slogdet(root).logabsdet - (len(slow) + 1) * tails)
        return torch.stack(scores).argmax(0)


class Surrogate:
    """An emulator for each part of a partition.

    Attributes:
        points: `[N, D]`, those that had been evaluated.
        error: The mean error of the tempered log likelihood at rows that were held out.
    """

    def __init__(
        self,
        model: Model,
        table: Evaluated,
        focus: Focus,
        modes: Sequence[Optimum],
        method: Method,
        earlier: "Surrogate | None",
    ) -> None:
        self.model, self.points, self._width = model, table.points, table.outputs.shape[1]
        heights = log_likelihoods(model, table)
        # Nothing much higher than the best call so far is believed.
        self._ceiling = heights.max().item() + model.dim / 2 + 3
        owners = Partition(model, modes)(table.points)[~table.failed]
        modes = [mode for index, mode in enumerate(modes) if (owners == index).sum() > 3]
        self.partition = Partition(model, modes)
        owners, typical = self.partition(table.points), self.partition(focus.points)
        self.emulators: list[Emulator] = [
            Emulator(
                model,
                table,
                heights,
                (owners == index).nonzero()[:, 0],
                focus._replace(points=focus.points[typical == index]),
                method,
                earlier.emulators[0] if earlier else None,
            )
            for index in range(len(self.partition))
        ]
        misses = focus.beta * torch.cat([emulator.misses for emulator in self.emulators])
        self.error = misses.clamp(max=5).mean().nan_to_num(5.0).item()

    def for_model(self, model: Model) -> Self:
        """The same fits, under the likelihood of a `model` that has the same calls."""
        twin = copy.copy(self)
        twin.model, twin.emulators = model, [copy.copy(part) for part in self.emulators]
        for emulator in twin.emulators:
            emulator.model = model
        return twin

    def _parts(self, points: Tensor) -> Iterator[tuple[Tensor, Emulator]]:
        owners = self.partition(points)
        for index, emulator in enumerate(self.emulators):
            if len(rows := (owners == index).nonzero()[:, 0]):
                yield rows, emulator

    def predict(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `Emulator.predict`."""
        if len(self.emulators) == 1:
            return self.emulators[0].predict(points)
        outputs = points.new_empty(len(points), self._width)
        success, penalty = points.new_empty(2, len(points))
        for rows, emulator in self._parts(points):
            outputs[rows], success[rows], penalty[rows] = emulator.predict(points[rows])
        return outputs, success, penalty

    def __call__(self, points: Tensor) -> Terms:
        terms = points.new_full((3, len(points)), -math.inf)
        inside = self.model.coordinates.contains(points).nonzero()[:, 0]
        for rows in inside.split(max(_BLOCK // self._width, 16)) if len(inside) else ():
            outputs, terms[2, rows], penalty = self.predict(points[rows])
            log_prior, log_likelihood = self.model.terms(points[rows], outputs)
            terms[0, rows] = log_prior - penalty
            terms[1, rows] = log_likelihood.minimum(2 * self._ceiling - log_likelihood)
        log_prior, log_likelihood, log_success = terms
        if self.model.hierarchy:  # half of such a prior would no longer hold its members together
            return Terms(log_prior, log_likelihood, log_success, log_prior)
        wide = Wide(self.model.coordinates.bounded)
        return Terms(log_prior, log_likelihood, log_success, wide.log_prob(points))

    def at(self, beta: float) -> Callable[[Tensor], Tensor]:
        """Its log density at the inverse temperature `beta`."""
        return lambda points: self(points).tempered(beta)

    def slopes(self, points: Tensor) -> Tensor:
        """`[N, D]`, the gradient of the log likelihood; zero where it has none."""
        found = torch.zeros_like(points)
        for rows, emulator in self._parts(points):
            for some in rows.split(max(_BLOCK // self._width, 16)):
                with torch.enable_grad():
                    leaf = points[some].requires_grad_()
                    total = self.model.terms(leaf, emulator.predict(leaf)[0])[1]
                    (found[some],) = torch.autograd.grad(total.nan_to_num(0, 0, 0).sum(), leaf)
        return found.nan_to_num(0.0, 0.0, 0.0).clamp(-1e100, 1e100)

    def sd(self, points: Tensor) -> Tensor:
        """`[N]`, the predictive sd of the log likelihood."""
        found = torch.empty_like(points[:, 0])
        for rows, emulator in self._parts(points):
            found[rows] = emulator.sd(points[rows])
        return found.nan_to_num(1e9, 1e9)


class Learner:
    """Fits the kind of surrogate that does best on rows that are held out.

    The kinds are one process, a process for each mode, and one network; and where the outputs fall
    into blocks, a process for each of those. Where calls bring slopes, one learns those too.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._kept: dict[_Kind, tuple[int, Surrogate]] = {}
        self._best: _Kind | None = None

    def fit(self, table: Evaluated, focus: Focus, modes: Sequence[Optimum]) -> Surrogate:
        model, count, modes = self.model, int(focus.recent.sum()), modes[:_MAX_PARTS]
        kinds: list[_Kind] = [(False, "blocks")] if model.blocks else []
        # A fit on all columns at once is the safeguard against wrong blocks, once it has the rows.
        enough = count * model.num_inputs > model.least_design * len(model.slow)
        if not kinds or (enough and model.is_narrow):
            methods: list[Method] = ["slopes", "process"] if model.has_slopes else ["process"]
            kinds += [(False, method) for method in methods]
            kinds += [(True, method) for method in methods if len(modes) > 1]
            kinds += [(False, "network")] if count > _NETWORK_ROWS else []
        fits: dict[_Kind, Surrogate] = {}
        for kind in sorted(kinds, key=lambda kind: kind != self._best):
            least = min([fit.error for fit in fits.values()], default=math.inf)
            then, earlier = self._kept.get(kind, (0, None))
            # A network gains from each round of training, so one that is behind may yet catch up.
            close = earlier is not None and earlier.error < least * (
                2 if kind[1] == "network" else 1.2
            )
            if least > _GOOD_ENOUGH and (close or count > _RETRY * then or not fits):
                apart, method = kind
                fits[kind] = Surrogate(
                    self.model, table, focus, modes if apart else [], method, earlier
                )
                self._kept[kind] = count, fits[kind]
        self._best = min(fits, key=lambda kind: fits[kind].error)
        return fits[self._best]


def log_likelihoods(model: Model, table: Evaluated) -> Tensor:
    """`[N]`, of the table's rows."""
    found = table.log_density - model.log_prior(table.points)
    return found.nan_to_num(-math.inf, -math.inf, -math.inf)

"""Updating blocks of parameters in turn."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from torchmc._core.checks import check_choice
from torchmc._core.state import CONTEXT, Evaluate, Info, State
from torchmc._core.stateful import keys
from torchmc._kernels.base import Adapter, Kernel, Phase
from torchmc._kernels.block import Block, BlockEvaluate
from torchmc._kernels.conditional import Conditional
from torchmc._targets.density import Traits


@dataclass(frozen=True)
class SweepInfo(Info):
    """A sweep counts as accepted if any block moved. `moves` has each block's old, new and info."""

    moves: tuple[tuple[State, State, Info], ...] = ()


class Gibbs(Kernel):
    """Updates blocks of parameters in turn, each from its full conditional or by another kernel.

    A conditional is a function from the current constrained values, with a leading chain axis, to
    the `Distribution` of the block's parameter, or to a dict of independent ones if it has several.
    Its draw passes through the accept rule, so an approximate conditional is valid too. Discrete
    parameters need a conditional. Every kernel is tuned on its own block.

    Args:
        blocks: A dict, or a list of pairs, from a block to its conditional or kernel. A block is
            a name or a tuple of names. If the target has a single tensor of parameters, it may
            also be a position in that tensor, a tuple of positions or a slice.
        scan: "fixed" visits the blocks in the order given; "random" shuffles them at each step.

    Example:
        >>> def label(v):
        ...     return torch.distributions.Bernoulli(logits=2 * v["mean"])
        >>> chains = sample(target, Gibbs({"label": label, ("mean", "sd"): HMC()}))
    """

    _keys = keys("kernels")
    # The blocks' kernels name their own.
    _pieces = ()

    def __init__(
        self, blocks: Mapping[Any, Any] | Iterable[tuple[Any, Any]], *, scan: str = "fixed"
    ) -> None:
        super().__init__()
        self.scan = check_choice("scan", scan, ("fixed", "random"))
        pairs: list[Any] = list(blocks.items() if isinstance(blocks, Mapping) else blocks)
        if not pairs or not all(isinstance(p, tuple | list) and len(p) == 2 for p in pairs):
            raise TypeError(
                f"blocks={blocks!r} must map each block to a kernel or a conditional, as in "
                "{'mean': HMC(), 'label': conditional}."
            )
        for key, update in pairs:
            if isinstance(update, Gibbs | type) or not callable(update):
                raise TypeError(
                    f"The block {key!r} is updated by {update!r}; pass a kernel instance other "
                    "than Gibbs, or a function from the values to a Distribution."
                )
        self._updates = [(key, update) for key, update in pairs]
        self.kernels: Any = nn.ModuleList()

    def _bind(self, traits: Traits) -> None:
        self._blocks = [Block(key, traits.space) for key, _ in self._updates]
        covered = {column for block in self._blocks for column in block.columns}
        for name, site in traits.space.sites.items():
            if missing := set(range(traits.space.dim)[site.columns]) - covered:
                where = "" if traits.space.named else f" at the positions {sorted(missing)}"
                raise ValueError(f"No block updates {name!r}{where}; add one to Gibbs.")
        self.kernels = nn.ModuleList()
        for block, (_, update) in zip(self._blocks, self._updates, strict=True):
            if isinstance(update, Kernel):
                # One kernel may have been given for several blocks.
                kernel = copy.deepcopy(update).to(traits.space.device)
            else:
                kernel = Conditional(update, block)
            kernel._bind(replace(traits, space=block.space))
            self.kernels.append(kernel)
        if any(kernel.adaptation == "vanishing" for kernel in self.kernels):
            self.adaptation = "vanishing"

    def setup(self, state: State) -> None:
        for block, kernel in zip(self._blocks, self.kernels, strict=True):
            kernel.setup(block.narrow(state))

    def step(self, state: State, evaluate: Evaluate) -> tuple[State, Info]:
        return self._sweep(state, evaluate, lambda i, *args: self.kernels[i].step(*args))

    def _sweep(
        self,
        state: State,
        evaluate: Evaluate,
        move: Callable[[int, State, Evaluate], tuple[State, Info]],
    ) -> tuple[State, Info]:
        count = len(self._blocks)
        shuffled = self.scan == "random"
        moves = {}
        for i in torch.randperm(count, device="cpu").tolist() if shuffled else range(count):
            block = self._blocks[i]
            old = block.narrow(state)
            inner = BlockEvaluate(block, evaluate, old.extras[CONTEXT])
            if self.kernels[i].needs_grad:
                old = inner(old.position, old.beta, grad=True)
            new, info = move(i, old, inner)
            state, moves[i] = block.widen(new), (old, new, info)
        infos = [report for _, _, report in moves.values()]
        diverged = [report.diverged for report in infos if report.diverged is not None]
        return state, SweepInfo(
            accepted=torch.stack([report.accepted for report in infos]).any(0),
            log_ratio=torch.stack([report.accept_prob for report in infos]).mean(0).log(),
            proposed=block.widen(info.proposed),
            diverged=torch.stack(diverged).any(0) if diverged else None,
            moves=tuple(moves[i] for i in range(count)),
        )

    def _adapter(self) -> Adapter | None:
        adapters = {str(i): kernel._adapter() for i, kernel in enumerate(self.kernels)}
        present = {key: adapter for key, adapter in adapters.items() if adapter is not None}
        return GibbsAdapter(present) if present else None

    def _cost(self) -> int:
        return sum(kernel._cost() + kernel.needs_grad for kernel in self.kernels)

    def _overfits(self, dim: int, count: int) -> bool:
        return super()._overfits(dim, count) or any(k._overfits(dim, count) for k in self.kernels)

    def _piece_calls(self) -> int:
        return sum(getattr(kernel, "_piece_calls", kernel._cost)() for kernel in self.kernels)

    def _warnings(self) -> list[str]:
        return [
            f"In the block {block.key!r}: {warning}"
            for block, kernel in zip(self._blocks, self.kernels, strict=True)
            for warning in kernel._warnings()
        ]

    def _suggest_warmup(self, dim: int, num_chains: int, max_evaluations: int | None) -> int:
        share = max_evaluations and max_evaluations // len(self.kernels)
        return max(kernel._suggest_warmup(dim, num_chains, share) for kernel in self.kernels)


class GibbsAdapter(Adapter[Gibbs]):
    """Passes each call on to the adapters of the blocks that have one, keyed by position."""

    _keys = keys("adapters")

    def __init__(self, adapters: Mapping[str, Adapter]) -> None:
        super().__init__()
        self.adapters: Any = nn.ModuleDict(adapters)

    def _each(self, gibbs: Gibbs) -> list[tuple[int, Adapter, Kernel]]:
        return [(int(i), adapter, gibbs.kernels[int(i)]) for i, adapter in self.adapters.items()]

    def setup(self, kernel: Gibbs, state: State) -> None:
        for i, adapter, inner in self._each(kernel):
            adapter.setup(inner, kernel._blocks[i].narrow(state))

    def step(
        self, kernel: Gibbs, state: State, evaluate: Evaluate, phase: Phase
    ) -> tuple[State, Info]:
        def move(i: int, part: State, inner: Evaluate) -> tuple[State, Info]:
            if str(i) in self.adapters:
                return self.adapters[str(i)].step(kernel.kernels[i], part, inner, phase)
            return kernel.kernels[i].step(part, inner)

        result = kernel._sweep(state, evaluate, move)
        self.done = all(adapter.done for adapter in self.adapters.values())
        return result

    def update(self, kernel: Gibbs, old: State, new: State, info: Info) -> None:
        assert isinstance(info, SweepInfo)
        # A driver allows for noise by shifting the log ratio of the whole sweep.
        plain = torch.stack([report.accept_prob for _, _, report in info.moves]).mean(0).log()
        shift = (info.log_ratio - plain).nan_to_num(0.0, 0.0, 0.0).amax()
        for i, adapter, inner in self._each(kernel):
            before, after, report = info.moves[i]
            report = replace(report, log_ratio=report.log_ratio + shift)
            adapter.update(inner, before, after, report)

    def refit(self, kernel: Gibbs, population: State) -> None:
        for i, adapter, inner in self._each(kernel):
            adapter.refit(inner, kernel._blocks[i].narrow(population))

    def finish(self, kernel: Gibbs, state: State) -> None:
        for i, adapter, inner in self._each(kernel):
            adapter.finish(inner, kernel._blocks[i].narrow(state))

    def follow(self, kernel: Gibbs, old: State, new: State, info: Info) -> None:
        assert isinstance(info, SweepInfo)
        for i, adapter, inner in self._each(kernel):
            if inner.adaptation == "vanishing":
                adapter.follow(inner, *info.moves[i])

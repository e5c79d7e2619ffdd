"""The draws of any result in one form, with a simulator's outputs at them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc._evaluations.layout import Layout
from torchmc._results import Chains, Particles
from torchmc._results.summary import printable
from torchmc._spaces.space import UNNAMED, Space, Values, by_name
from torchmc._targets.simulator import Simulator
from torchmc._targets.target import Target

# Unless the user asks for more draws, an array of their outputs has at most so many numbers.
_NUMBERS = 2**25


class Draws(NamedTuple):
    """Some of a result's draws, along one axis.

    Attributes:
        rows: `[N]`, their places among all, with chains laid end to end.
    """

    rows: Tensor
    values: dict[str, Tensor]
    derived: dict[str, Tensor]
    log_prob: Tensor


def check_result(result: Any) -> None:
    if not isinstance(result, Chains | Particles):
        raise TypeError(
            f"result is a {type(result).__name__}; pass what infer, sample or smc returned, and "
            "then the model."
        )
    if not result.log_prob.numel():
        raise ValueError("These chains hold no draws, as the run ended in warm-up.")
    if isinstance(result, Chains) and result.signs is not None and (result.signs < 0).any():
        raise ValueError("Some of these draws count negatively; use chains.expectation(fn).")


def with_outputs(result: Chains | Particles) -> Chains | Particles:
    """`result`; or if its outputs were too many to learn, its draws that were evaluated."""
    kept = result._contents["result"]
    if kept.get("real") is None:
        return result
    own = {**kept["real"], "real": None, "log_likelihood": None, "pareto_k": None}
    return Particles({"result": kept | own, "resume": result._contents["resume"]})


def space_of(model: Target) -> Space:
    """The parameters, without beginning a run as a costly target's own method would."""
    return Target._space(model)


def check_parameters(result: Chains | Particles, space: Space, owner: str) -> None:
    lead = result.log_prob.ndim
    found = {name: list(value.shape[lead:]) for name, value in by_name(result.samples).items()}
    wanted = {name: list(site.shape) for name, site in space.sites.items()}
    if found != wanted:
        raise ValueError(f"The result has the parameters {found}, but {owner} has {wanted}.")


def spread_rows(chains: Chains, count: int) -> Tensor:
    """`[chain, draw]`, evenly spaced draws of each chain: `count` in all, if there are so many."""
    num_chains, length = chains.log_prob.shape
    each, device = min(length, -(-count // num_chains)), chains.log_prob.device
    steps = length - 1 - (torch.arange(each, device=device) * length // each).flip(0)
    return torch.arange(num_chains, device=device)[:, None] * length + steps


def take(result: Chains | Particles, rows: Tensor, device: torch.device) -> Draws:
    def taken(parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        last = result.log_prob.ndim - 1
        return {name: part.flatten(0, last)[rows].to(device) for name, part in parts.items()}

    log_prob = result.log_prob.flatten()[rows].to(device)
    return Draws(rows, taken(by_name(result.samples)), taken(result.derived), log_prob)


def as_seen(values: dict[str, Tensor], space: Space) -> Values:
    """In the form that the model gets."""
    return values if space.named else values[UNNAMED]


def row_width(result: Chains | Particles, model: Simulator) -> int:
    """How many numbers the outputs of one draw have, or its data if those are more."""
    shapes = result._contents["result"].get("output_shapes") or model._output_shapes()
    return model._width(max(Layout(shapes).size, 1))


def affordable_draws(result: Chains | Particles, model: Simulator) -> int:
    """For how many draws the outputs can be held in moderate memory."""
    return max(1, _NUMBERS // row_width(result, model))


def outputs_at(result: Chains | Particles, model: Simulator, draws: Draws) -> tuple[Tensor, Layout]:
    """`[N, M]` and their layout: those that the result holds, or else those of the archive."""
    own = result._outputs(draws.rows) if isinstance(result, Particles) else None
    if own is not None:
        kept = result._contents["result"]
        layout = Layout(kept["output_shapes"], kept.get("output_labels"))
        return own.to(draws.log_prob.device), layout
    layout, missing = model._stored_layout(), len(draws.rows)
    if layout.size:
        outputs = model._stored_outputs(draws.values)
        missing = int(outputs.isnan().all(1).sum())
    if missing:
        raise ValueError(
            f"The model's archive lacks the outputs of {missing:,} of {len(draws.rows):,} draws. "
            "Pass the Simulator that made this result, or one with its `archive`. An archive "
            "outlives its process only if it is a file, and a run of infer that ended before its "
            "first check has no outputs."
        )
    return outputs, layout


def replicates(law: Any, data: Tensor, count: int) -> Tensor:
    """`[count, *data.shape]`. One law may stand for many data, and each needs its own draw."""
    wanted = data.shape[: data.ndim - len(law.event_shape)]
    if law.batch_shape.numel() < wanted.numel():
        law = law.expand(torch.broadcast_shapes(law.batch_shape, wanted))
    return law.sample((count,)).reshape(count, *data.shape).to(data.dtype)


def output_misses(result: Chains | Particles) -> Tensor | None:
    """`[M]`, the mean error of each output that a surrogate gets wrong, and zero for the rest."""
    return (
        result._contents["result"].get("output_misses") if isinstance(result, Particles) else None
    )


def wrong_outputs(misses: Tensor, layout: Layout) -> str:
    """Names the outputs whose `misses` are not zero, and the remedy."""
    found = [
        f"{int(part.count_nonzero()):,} of {part.numel():,} in {repr(name) if name else 'all'}, "
        + (f"by up to {part.max():.2g}" if part.isfinite().all() else "which are not always finite")
        for name, part in layout.unpack(misses).items()
        if part.any()
    ]
    return printable(
        f"At fresh evaluations the surrogate missed some outputs: {'; '.join(found[:5])}. The "
        "posterior is checked only through the likelihood. Run infer with exact=True, which gives "
        "real outputs; with the same checkpoint or archive, nothing is paid twice."
    )

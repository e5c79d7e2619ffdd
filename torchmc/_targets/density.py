"""A target bound to its space: the evaluator that drivers hand to kernels."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions.transforms import identity_transform

from torchmc._core.rng import own_stream
from torchmc._core.state import LIKELIHOOD_GRAD, PRIOR_GRAD, Evaluate, State
from torchmc._core.stateful import Stateful
from torchmc._spaces.space import Space
from torchmc._targets.crosstalk import Reductions, check_repeated
from torchmc._targets.randomness import first_terms
from torchmc._targets.target import Target, Terms

# The key in `State.extras` of the sign, `[C]`, of a likelihood estimate that can be negative.
SIGN = "sign"


@dataclass(frozen=True)
class Traits:
    """What a kernel may know about a target before any evaluation."""

    space: Space
    noisy: bool
    differentiable: bool
    has_outputs: bool = False


class Density:
    """Evaluates a target on flat positions, and counts calls and faults in `tally`.

    NaN and `+inf` both come back as `-inf`, with no look at the values from the host. Drivers
    call `raise_on_infinite` to turn the latter into an error.
    """

    def __init__(self, target: Target, space: Space, *, jacobian: bool = True) -> None:
        self.target, self.space, self.jacobian = target, space, jacobian
        self.traits = Traits(space, target.noisy, target._differentiable, target._simulates)
        self.tally = Tally(space)
        kind = type(target)
        batched = (kind._terms, kind._likelihood) == (Target._terms, Target._likelihood)
        self._may_mix_rows = batched and not target.noisy
        # A costly target checks that itself.
        self._may_be_random = not (target.noisy or target._interruptible)
        self._unbounded = batched and all(
            site.transform is identity_transform and not site.discrete
            for site in space.sites.values()
        )

    def __call__(self, position: Tensor, beta: Tensor, *, grad: bool = False) -> State:
        # Not in a resumed run, whose count of evaluations must equal that of an unbroken one.
        first = self._may_mix_rows and self.tally.num_evaluations <= 1 < len(position)
        if first and is_eager(position) and not position.is_meta:
            return self._first_batch(position, beta, grad)
        if grad:
            terms = self._terms_with_grad(position)
        else:
            with torch.no_grad():
                terms = self._terms(position)
        self.tally.count(terms.num_calls)
        value = torch.where(terms.log_prior == -math.inf, -math.inf, terms.log_likelihood)
        self.tally.note(position, value)
        value = value.nan_to_num(-math.inf, -math.inf, -math.inf)
        return State(position, terms.log_prior, value, beta, terms.extras)

    def _first_batch(self, position: Tensor, beta: Tensor, grad: bool) -> State:
        self._may_mix_rows = False
        with Reductions(len(position)) as reductions:
            state = self(position, beta, grad=grad)
        if reductions.first is not None:
            values = state.log_likelihood
            row = int(values.where(values.isfinite(), math.nan).nanmedian(0).indices)
            # A batch of another size, but not of one, which a function may squeeze away.
            rows = [row] * (3 if len(position) == 2 else 2)
            again = self(position[rows], beta[rows]).log_likelihood[0].item()
            point = self.space.describe(position[row])
            check_repeated(values[row].item(), again, reductions.first, point)
        return state

    def gradient(self, position: Tensor, beta: Tensor) -> Tensor:
        """`[C, D]`, the gradient of the log density alone: one backward pass instead of two."""
        with torch.enable_grad():
            if self._unbounded:
                # Finite points are all inside, and checking that can cost more than the target.
                leaf = position.detach().nan_to_num(0.0, 0.0, 0.0).requires_grad_()
                with _shield(leaf):
                    values, log_prior = self.space.log_prior(leaf)
                    terms = Terms(log_prior, self.target(values), {}, len(leaf))
            else:
                leaf = position.detach().requires_grad_()
                terms = self._terms(leaf)
            total = torch.addcmul(terms.log_prior, beta, terms.log_likelihood)
            grad = _gradient(total, leaf)
        self.tally.count(terms.num_calls)
        return grad

    def _terms(self, position: Tensor) -> Terms:
        with _shield(position):
            if self._may_be_random and is_eager(position) and not position.is_meta:
                self._may_be_random = False
                terms = first_terms(self.target, self.space, position, jacobian=self.jacobian)
            else:
                terms = self.target._terms(self.space, position, jacobian=self.jacobian)
        return terms._replace(log_likelihood=self._checked(terms.log_likelihood, position))

    def _terms_with_grad(self, position: Tensor) -> Terms:
        with torch.enable_grad():
            leaf = position.detach().requires_grad_()
            terms = self._terms(leaf)
            extras = {key: value.detach() for key, value in terms.extras.items()}
            extras[PRIOR_GRAD] = _gradient(terms.log_prior, leaf)
            extras[LIKELIHOOD_GRAD] = _gradient(terms.log_likelihood, leaf)
        return Terms(
            terms.log_prior.detach(), terms.log_likelihood.detach(), extras, terms.num_calls
        )

    def _checked(self, value: Any, position: Tensor) -> Tensor:
        count = len(position)
        if isinstance(value, Tensor) and value.shape == (count,):
            return value.to(position.dtype)
        if isinstance(value, Tensor):
            error, got = ValueError, f"a tensor of shape {list(value.shape)}"
            remedy = "Sum over every axis but the first, which holds the chains."
        else:
            error, got = TypeError, "None" if value is None else f"a {type(value).__name__}"  # type: ignore[assignment]
            remedy = "Return a tensor, or wrap a NumPy function of one point in BlackBox."
        raise error(
            f"The target returned {got} for {count} points, the first being "
            f"{self.space.describe(position[0])}; expected a tensor of shape [{count}]. {remedy}"
        )

    def raise_on_infinite(self) -> None:
        """Raise if the target has ever returned `+inf`. This reads from the device."""
        if self.tally.fault_counts[1] > 0:
            raise ValueError(
                f"The target returned +inf at {self.space.describe(self.tally.fault_points[1])}. "
                "A log density must be finite, or -inf where the density is zero."
            )


def _shield(position: Tensor) -> AbstractContextManager[None]:
    """Keep a target that reseeds torch from repeating the chain's proposals, unless in a trace."""
    return own_stream(position.device) if is_eager(position) else nullcontext()


def is_eager(position: Tensor) -> bool:
    """Whether operations on `position` run as they come, and nothing traces or captures them."""
    if type(position) is not Tensor or torch.compiler.is_compiling():
        return False
    return not (position.is_cuda and torch.cuda.is_current_stream_capturing())


def _gradient(term: Tensor, leaf: Tensor) -> Tensor:
    """The gradient of each row's `term`, and zero where it is not finite.

    Any fixed function of the position keeps a gradient kernel exact, and a finite one lets a
    trajectory reach an end point at which a fault can be counted.
    """
    if not term.requires_grad:
        return torch.zeros_like(leaf)
    (grad,) = torch.autograd.grad(term.sum(), leaf, retain_graph=True, materialize_grads=True)
    return grad.nan_to_num(0.0, 0.0, 0.0)


def gradient_of(evaluate: Evaluate, position: Tensor, beta: Tensor) -> Tensor:
    """`[C, D]`, the gradient at a point whose density is not needed. It costs one evaluation."""
    if hasattr(evaluate, "gradient"):
        return evaluate.gradient(position, beta)
    return evaluate(position, beta, grad=True).grad


class Tally(Stateful):
    """Counts evaluations, and for NaN (row 0) and `+inf` (row 1) keeps a count and a point."""

    num_evaluations: int
    fault_counts: Tensor
    fault_points: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self._keep(
            num_evaluations=0,
            fault_counts=torch.zeros(2, dtype=torch.long, device=space.device),
            fault_points=torch.zeros(2, space.dim, dtype=space.dtype, device=space.device),
        )

    def count(self, num_calls: int) -> None:
        # Assigning through `nn.Module` would cost as much as a small tensor operation.
        vars(self)["num_evaluations"] += num_calls

    def note(self, position: Tensor, value: Tensor) -> None:
        # On the CPU a look costs less than the bookkeeping. `Reductions` would note a plain sum.
        if value.is_cpu and is_eager(value) and value.unsqueeze(0).sum(1).item() < math.inf:
            return
        faults = torch.stack([value.isnan(), value == math.inf])
        found, row = faults.max(1)
        points = self.fault_points
        points.copy_(torch.where(found[:, None], position[row], points))
        self.fault_counts.add_(faults.sum(1))

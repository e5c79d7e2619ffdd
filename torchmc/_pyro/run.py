"""One run of a Pyro model at given values, with its log density."""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from pyro.distributions import Delta, Unit
from pyro.distributions.torch_distribution import TorchDistributionMixin
from pyro.poutine.messenger import Messenger
from pyro.poutine.subsample_messenger import _Subsample
from torch import Tensor
from torch.distributions import Transform
from torch.distributions.transforms import identity_transform

from torchmc._core.checks import unmasked
from torchmc._core.distributions import integer_parameters, map_tensors
from torchmc._pyro.enumeration import Enumerate, sum_out
from torchmc._pyro.sites import (
    Latent,
    Message,
    bijection,
    off_the_bounds,
    same_support,
    score,
    support_of,
    unwrap,
    weigh,
)

# Gives the unconstrained value of a latent site, from the site and its map to the support.
Choose = Callable[[Message, Transform], Tensor]


@dataclass(frozen=True)
class Layout:
    """What a first look at a model has shown.

    Attributes:
        latents: The continuous latent sites, in the order in which the model reaches them.
        discrete: The names of the sites that are summed out.
        plate_depth: How many axes the plates, and any other batch axes, take.
        reads: Whether latent values reach Python or NumPy.
        cuts: Whether latent values leave autograd's sight.
        improper: The sites from whose prior one cannot draw.
        copied: The sites whose distribution is replaced by a copy: it was made with validation on,
            outside the model, has integers for real parameters, or is not Pyro's and in a plate.
        checked: The observed sites whose data lie within their bounds wherever the chain is.
        guarded: The sites whose distribution may be given parameters that it does not allow.
    """

    latents: dict[str, Latent] = field(default_factory=dict)
    discrete: list[str] = field(default_factory=list)
    plate_depth: int = 0
    reads: bool = False
    cuts: bool = False
    improper: list[str] = field(default_factory=list)
    copied: set[str] = field(default_factory=set)
    checked: set[str] = field(default_factory=set)
    guarded: set[str] = field(default_factory=set)


class _Stop(BaseException):
    """Leaves the model early, past any `except Exception` in it."""


class Run(Messenger):
    """Supplies a model's latent values and scores its sites, hiding them from outer handlers.

    Args:
        batched: Whether this runs under vmap. If so it cannot stop at a value that has rounded out
            of its support, and gives the rest of the model a harmless one instead.
        scored: Whether the densities are wanted. If not, discrete sites are drawn from the prior.
        last: The site after which to leave the model.
    """

    def __init__(
        self,
        layout: Layout,
        choose: Choose,
        *,
        batched: bool = False,
        scored: bool = True,
        last: str | None = None,
    ) -> None:
        super().__init__()
        self.layout, self.choose = layout, choose
        self.batched, self.scored, self.last = batched, scored, last
        self.free: dict[str, Tensor] = {}
        self.values: dict[str, Tensor] = {}
        self.stopped = self._singular = False
        self._sites: dict[str, Message] = {}
        self._priors: list[tuple[Message, Tensor]] = []
        self._likelihoods: list[tuple[Message, Tensor]] = []
        self._maps: list[tuple[Transform, Tensor, Tensor]] = []
        self._inside: list[Tensor] = []

    def execute(self, model: Callable[[], object]) -> "Run":
        """Run `model`, which has its arguments bound."""
        with suppress(_Stop), self:
            try:
                if self.scored and self.layout.discrete:
                    self._enumerated(model)
                else:
                    model()
            except torch.linalg.LinAlgError:
                # A covariance that is not positive definite, which Pyro's kernels reject as well.
                if self.batched or not self.scored:
                    raise
                self.stopped = self._singular = True
        if not self.stopped and len(self.free) != len(self.layout.latents):
            raise _changed(next(name for name in self.layout.latents if name not in self.free))
        return self

    def _enumerated(self, model: Callable[[], object]) -> None:
        try:
            with Enumerate(-1 - self.layout.plate_depth):
                model()
        except Exception as error:
            error.add_note(
                f"The discrete sites {self.layout.discrete} are summed out, so the model sees all "
                "their values at once. It must broadcast over them, without .item() or `if`."
            )
            raise

    def _process_message(self, msg: Message) -> None:
        msg["stop"] = True
        fn, name = msg["fn"], msg["name"]
        if msg["type"] != "sample" or msg["infer"].get("_deterministic"):
            return
        if isinstance(fn, _Subsample):
            if fn.subsample_size is not None and fn.subsample_size < fn.size:
                raise ValueError(
                    f"The plate {name!r} is subsampled, which biases the likelihood. Remove its "
                    "subsample_size."
                )
            return
        if name in self._sites:
            raise ValueError(f"The model has two sites named {name!r}; give each its own name.")
        self._sites[name] = msg
        if self._needs_copy(msg):
            fn = msg["fn"] = _usable(fn, msg)
        if msg["value"] is None:
            self._supply(msg)
        elif "_enumerate_dim" in msg["infer"]:
            self._add_prior(msg, self._score(msg, check=False))
        elif self.scored:
            self._observe(msg)

    def _needs_copy(self, site: Message) -> bool:
        return site["name"] in self.layout.copied

    def _supply(self, site: Message) -> None:
        name, fn = site["name"], site["fn"]
        latent = self.layout.latents.get(name)
        if latent is None:
            if name in self.layout.discrete or isinstance(unwrap(fn), Delta):
                return
            raise _changed(name)
        support, transform = latent.support, latent.transform
        if latent.moving:
            support = support_of(fn)
            transform = bijection(name, support)
        elif self.layout.reads and not same_support(support, support_of(fn)):
            raise ValueError(
                f"The support of the site {name!r} has changed from {support} to {fn.support}, "
                "by way of Python numbers. Compute its bounds from other sites with torch alone."
            )
        free = self.free[name] = self.choose(site, transform)
        value = free
        if transform is not identity_transform:
            value = transform(free)
            self._maps.append((transform, free, value))
        if latent.moving and value.shape != latent.shape:
            raise ValueError(
                f"The support of the site {name!r} depends on a discrete site that is summed out. "
                "Draw it on a fixed support, and rescale it in the model."
            )
        if value.dtype != latent.dtype:
            value = value.to(latent.dtype)
        self.values[name] = value
        if name == self.last:
            self._stop()
        if transform is not identity_transform:
            if self.batched:
                inside = torch.as_tensor(off_the_bounds(support, value))
                self._inside.append(inside)
                value = torch.where(inside, value, transform(torch.zeros_like(free)).to(value))
            elif not off_the_bounds(support, value if value.ndim else value.item()):
                self._stop()
        # The model may change its value in place, and `free` is a view of the chain's state.
        site["value"] = value.clone()
        if self.scored:
            self._add_prior(site, self._score(site, check=latent.overstated))

    def _score(self, site: Message, *, check: bool) -> Tensor:
        return score(site, check=check, guard=site["name"] in self.layout.guarded)

    def _stop(self) -> None:
        self.stopped = True
        raise _Stop

    def _add_prior(self, site: Message, log_prob: Tensor) -> None:
        mask, scale = site["mask"], site["scale"]
        prior = weigh(log_prob, 1.0, mask)
        if isinstance(scale, Tensor) or scale != 1:
            # The prior stays the distribution that is drawn from, as tempering needs.
            self._likelihoods.append((site, prior * (scale - 1)))
        twin = self.observed_twin(site)
        if twin is not None:
            # Entries that `obs_mask` marks as observed are never used. Pyro leaves them with no
            # density, to drift without limit; under their prior they stay in place.
            prior = prior + weigh(log_prob, 1.0, twin["mask"])
        self._priors.append((site, prior))

    def observed_twin(self, site: Message) -> Message:
        """The observed half of a statement with `obs_mask`, if `site` is its latent half."""
        name = site["name"]
        if site["mask"] is None or not name.endswith("_unobserved"):
            return None
        return self._sites.get(name.removesuffix("_unobserved") + "_observed")

    def _observe(self, site: Message) -> None:
        if not isinstance(site["value"], Tensor):
            site["value"] = torch.as_tensor(unmasked(site["value"]))
        log_prob = self._score(site, check=site["name"] not in self.layout.checked)
        if isinstance(unwrap(site["fn"]), Unit):  # a factor may be a buffer that the model reuses
            log_prob = log_prob.clone()
        self._likelihoods.append((site, weigh(log_prob, site["scale"], site["mask"])))

    @property
    def terms(self) -> list[tuple[Message, Tensor]]:
        """Each site with its log density, not yet summed."""
        return self._priors + self._likelihoods

    def densities(self, like: Tensor, *, jacobian: bool) -> tuple[Tensor, Tensor]:
        """Return the log prior and the log likelihood, as scalars."""
        if self._singular:
            return like.new_zeros(()), like.new_full((), math.nan)
        if self.stopped:
            return like.new_full((), -math.inf), like.new_full((), -math.inf)
        if self.layout.discrete:
            depth = self.layout.plate_depth
            log_prior = sum_out(self._priors, depth)
            log_likelihood = sum_out(self.terms, depth) - log_prior
        else:
            log_prior = _total([term for _, term in self._priors], like)
            log_likelihood = _total([term for _, term in self._likelihoods], like)
        if jacobian and self._maps:
            terms = [t.log_abs_det_jacobian(free, value) for t, free, value in self._maps]
            log_prior = _total([log_prior, *terms], like)
        for inside in self._inside:
            log_prior = torch.where(inside, log_prior, -math.inf)
        return log_prior, log_likelihood


def replay(free: Mapping[str, Tensor]) -> Choose:
    """Give each site its entry of `free`."""
    return lambda site, _: free[site["name"]]


def _usable(fn: Any, site: Message) -> Any:
    if site["value"] is None and not isinstance(fn, TorchDistributionMixin):
        # Plates broadcast Pyro's own distributions only, and would leave one value for all entries.
        frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
        shapes = [(frame.size, *[1] * (-frame.dim - 1)) for frame in frames]
        fn = fn.expand(torch.Size(np.broadcast_shapes(fn.batch_shape, *shapes))) if frames else fn
    whole = {id(tensor) for group in integer_parameters(fn) for tensor in group}
    return map_tensors(fn, lambda t: t * 1.0 if id(t) in whole else t, validate=False)


def _total(terms: list[Tensor], like: Tensor) -> Tensor:
    sums = [term.sum() if term.ndim else term for term in terms]
    return functools.reduce(torch.add, sums) if sums else like.new_zeros(())


def _changed(name: str) -> ValueError:
    return ValueError(
        f"The site {name!r} is sampled in some runs of the model and not in others. Sample it on "
        "every branch; or, if it is an estimator's noise, draw it inside poutine.block()."
    )

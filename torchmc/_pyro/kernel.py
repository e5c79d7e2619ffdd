"""The library's kernels under Pyro's own MCMC drivers."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cloudpickle
import pyro
import torch
from pyro import poutine
from pyro.distributions import ImproperUniform
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor
from torch.distributions import Transform, constraints
from torch.distributions.transforms import identity_transform

from torchmc._core.rng import own_stream
from torchmc._kernels.base import Kernel
from torchmc._mcmc.health import diagnose_sampler
from torchmc._mcmc.sampler import bind_kernel
from torchmc._pyro.chain import Chain
from torchmc._pyro.density import PointDensity
from torchmc._pyro.draws import DrawFile, DrawFolder
from torchmc._pyro.sites import same_support
from torchmc._pyro.space import ModelSpace
from torchmc._pyro.survey import Start
from torchmc._pyro.target import PyroTarget
from torchmc._pyro.target_chain import TargetChain, fixed_maps, space_of
from torchmc._pyro.workers import GivenStarts, Params, chain_index, separate_stream
from torchmc._results.warning import SamplingWarning
from torchmc._targets.density import Density
from torchmc._targets.target import Target


class PyroKernel(MCMCKernel):
    """Stands where `NUTS(model)` stood in Pyro's `MCMC` and `StreamingMCMC`.

    The model may call NumPy or SciPy, since the default kernel takes no gradient. Pyro's driver
    runs each chain on its own; `sample(PyroTarget(model))` shares the work and the warm-up between
    chains, and can save checkpoints.

    Args:
        model: A function or module with Pyro statements, or a `Target` such as a `Simulator`.
        kernel: Any of the library's kernels; by default `KernelHMC()`. Each chain tunes a copy.
        potential_fn: Instead of a model, the negative log density of a dict of unconstrained
            tensors. It needs `initial_params`.
        noisy: Whether the likelihood is a random, unbiased estimate.
        init_strategy: One of Pyro's, such as `init_to_value`, for the sites that `initial_params`
            leaves out.
        keep_draws: Whether to copy the draws to a temporary file, for `rescue`.

    Attributes:
        transforms: For each site, the map from its values to those that hooks see.

    Example:
        >>> mcmc = pyro.infer.MCMC(PyroKernel(model), num_samples=1000)
        >>> mcmc.run(data)
    """

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        kernel: Kernel | None = None,
        *,
        potential_fn: Callable[[dict[str, Tensor]], Tensor] | None = None,
        noisy: bool = False,
        init_strategy: Callable[..., Any] | None = None,
        keep_draws: bool = True,
    ) -> None:
        if (model is None) == (potential_fn is None):
            raise ValueError("Pass either a model or a potential_fn.")
        if not callable(given := potential_fn if model is None else model):
            raise TypeError(f"{given!r} is not callable; pass a Pyro model or a potential_fn.")
        if isinstance(model, PyroTarget | Kernel):
            raise TypeError(f"model is a {type(model).__name__}; pass the Pyro model itself first.")
        if kernel is not None and not isinstance(kernel, Kernel):
            raise TypeError(f"kernel={kernel!r} is not a kernel; pass one such as KernelHMC().")
        if noisy and isinstance(model, Target) and not model.noisy:
            raise ValueError(f"Pass noisy=True to the {type(model).__name__}, not to PyroKernel.")
        self.model, self.kernel, self.potential_fn = model, kernel, potential_fn
        self.noisy, self.init_strategy = noisy, init_strategy
        self.transforms: dict[str, Transform] | None = None
        self._home = os.getpid()
        self._given = GivenStarts()
        self._supports: dict[str, constraints.Constraint] = {}
        self._begin: Callable[[], Chain] | None = None
        self._chain: Chain | None = None
        self._folder = DrawFolder() if keep_draws else None
        self._file: DrawFile | None = None

    def __getstate__(self) -> bytes:
        # A spawned worker can then be given a closure, and shares no tensor with its siblings.
        return cloudpickle.dumps(vars(self) | {"_begin": None, "_chain": None, "_file": None})

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))
        if chain_index(self._home) is None:  # a user's copy, which is a kernel of its own
            self._home, self._folder = os.getpid(), self._folder and DrawFolder()

    @property
    def save_params(self) -> list[str]:
        """The sites to record. Sorted, because the driver unpacks them in that order."""
        return self._save_params  # unset, this raises the AttributeError that the driver expects

    @save_params.setter
    def save_params(self, names: Iterable[str]) -> None:
        self._save_params = sorted({names} if isinstance(names, str) else set(names))

    @property
    def initial_params(self) -> Params | None:
        """The unconstrained start of the current chain."""
        if self._begin is None and self._chain is None:
            return self._given.get() or None
        return dict(self._current().initial_params)

    @initial_params.setter
    def initial_params(self, params: Params | None) -> None:
        self._given.add(params)

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        """Look at the model, and make ready a new chain with fresh tuning."""
        worker = chain_index(self._home)
        if worker is not None:
            separate_stream(worker)
        given = self._given.get(worker)
        start = Start(given, "initial_params", free=True, strategy=self.init_strategy)
        if isinstance(self.model, Target):
            if args or kwargs:
                raise TypeError("A target holds its own data; call run() with no arguments.")
            density = Density(self.model, space_of(self.model, given))
            self._publish({k: to_value.inv for k, to_value in fixed_maps(density.space).items()})
            chain_type: type[Chain] = TargetChain
        else:
            space, target = self._look_at_model(start, args, kwargs)
            self._publish_transforms(space, in_worker=worker is not None)
            density, chain_type = PointDensity(target, space), Chain
        if unknown := sorted(set(getattr(self, "save_params", ())) - set(density.space.sites)):
            raise ValueError(
                f"save_params names {unknown}, but the model's continuous latent sites are "
                f"{list(density.space.sites)}. Use Predictive for deterministic sites."
            )
        kernel = bind_kernel(self.kernel, density.traits)
        # The driver also calls this just for the transforms, so the chain begins only when asked.
        self._begin = functools.partial(chain_type, density, kernel, start, warmup_steps)

    def _look_at_model(self, start: Start, args: Any, kwargs: Any) -> tuple[ModelSpace, Target]:
        given = start.values
        if self.potential_fn is not None and not given:
            raise ValueError("A potential_fn does not name its parameters; pass initial_params.")
        if self.potential_fn is not None:
            target = PyroTarget(_as_model, self.potential_fn, given, noisy=self.noisy)
        else:
            assert self.model is not None
            target = PyroTarget(functools.partial(self.model, *args, **kwargs), noisy=self.noisy)
        with own_stream(torch.get_default_device()):
            return target._space_from(start), target

    def _publish_transforms(self, space: ModelSpace, *, in_worker: bool) -> None:
        latents = space.layout.latents
        supports = {k: s.support for k, s in latents.items()}
        supports |= dict.fromkeys(space.unmapped, constraints.real)
        if in_worker and self.transforms is not None:
            for name, support in supports.items():
                if not same_support(support, self._supports.get(name, constraints.real)):
                    raise ValueError(
                        f"The support of {name!r} has changed since the last run, and Pyro would "
                        "map the workers' draws by the old one. Make a new PyroKernel and MCMC."
                    )
        self._supports = supports
        transforms = {name: latent.transform.inv for name, latent in latents.items()}
        self._publish(transforms | dict.fromkeys(space.unmapped, identity_transform))

    def _publish(self, transforms: Mapping[str, Transform]) -> None:
        # The driver holds on to this dict from its first run, so it is changed in place.
        self.transforms = {} if self.transforms is None else self.transforms
        self.transforms.clear()
        self.transforms |= transforms

    def _current(self) -> Chain:
        if self._begin is not None:
            self._chain, self._begin = self._begin(), None
            if self._folder is not None:
                params = self._chain.params
                saved = {name: params[name] for name in getattr(self, "save_params", params)}
                self._file = self._folder.open(saved, self.transforms or {})
        if self._chain is None:
            raise RuntimeError("Call setup(warmup_steps, *args) first, as MCMC.run does.")
        return self._chain

    def sample(self, params: Mapping[str, Tensor]) -> Params:
        """Make one step from `params`; the first `warmup_steps` of them tune the kernel."""
        chain = self._current()
        warming_up = chain.sampler.warming_up
        try:
            chain.move_to(params)
            chain.step()
        except BaseException as error:
            if self._file is not None:
                error.add_note("Pyro discards its draws now; PyroKernel.rescue() still has them.")
            raise
        if self._file is not None and not warming_up:
            self._file.append(chain.params)
        return dict(chain.params)

    def cleanup(self) -> None:
        """End any processes that the target has started."""
        if isinstance(self.model, Target):
            self.model._release()

    def rescue(self) -> list[dict[str, Tensor]]:
        """Return the draws that Pyro's driver discards after an exception or Ctrl-C.

        Returns:
            For each chain that this kernel has begun, here or in a worker and oldest first, its
            constrained draws after warm-up, `[draw, ...]` by site.
        """
        if self._folder is None:
            raise RuntimeError("This kernel was made with keep_draws=False, and has kept none.")
        return self._folder.read()

    def logging(self) -> dict[str, str] | None:
        """What the progress bar shows."""
        chain = self._chain
        return None if chain is None else {"acc. rate": f"{chain.acceptance_rate:.3f}"}

    def diagnostics(self) -> dict[str, Any]:
        """The last chain's acceptance rate, divergent draws, runs of the model and warnings.

        The driver asks once, when a chain ends, so the warnings are also raised from here.
        """
        chain = self._chain
        if chain is None:
            return {}
        doubts = diagnose_sampler(chain.sampler, chain.state, chain.longest_stay, chain.num_steps)
        doubts = chain.precision_warnings() + chain.failure_warnings() + doubts
        for doubt in doubts:
            warnings.warn(doubt, SamplingWarning, stacklevel=2)
        found = {
            "acceptance rate": chain.acceptance_rate,
            "divergences": list(chain.divergences),
            "model evaluations": chain.density.tally.num_evaluations,
            "warnings": doubts,
        }
        # The driver files these beside the sites' statistics, and would overwrite a namesake's.
        return {key: value for key, value in found.items() if key not in chain.params}


def _as_model(potential_fn: Callable[[Params], Tensor], like: Params) -> None:
    params = {
        name: pyro.sample(name, ImproperUniform(constraints.real, (), value.shape))
        for name, value in like.items()
    }
    with poutine.block():
        energy = potential_fn(params)
    pyro.factor("<potential>", -energy)

"""One chain under Pyro's driver, on a target that is no Pyro model."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import Transform
from torch.distributions.transforms import identity_transform

from torchmc._core.checks import as_float_tensor
from torchmc._core.state import State
from torchmc._core.supports import NoFixedMap
from torchmc._mcmc.start import start_at, start_from_prior
from torchmc._pyro.chain import Chain
from torchmc._pyro.survey import Start
from torchmc._spaces.space import UNNAMED, Space, by_name
from torchmc._targets.target import Target


def space_of(target: Target, given: Mapping[str, Tensor]) -> Space:
    """The target's parameters, which `given` names if there is no prior."""
    if target.prior is not None:
        return target._space()
    if not given:
        raise ValueError(
            "A target with no prior does not name its parameters; pass initial_params."
        )
    return target._space(given[UNNAMED] if list(given) == [UNNAMED] else given)


def fixed_maps(space: Space) -> dict[str, Transform]:
    """From what the driver holds to each value. Without one fixed map, it holds the value."""
    return {
        name: site.transform
        if site.period is None and not isinstance(site.transform, NoFixedMap)
        else identity_transform
        for name, site in space.sites.items()
    }


class TargetChain(Chain):
    """Converts through the target's own space, which runs no model."""

    def _start(self, start: Start, grad: bool) -> State:
        space = self.density.space
        self._maps = fixed_maps(space)
        if unknown := sorted(set(start.values) - set(space.sites)):
            raise ValueError(
                f"initial_params names {unknown}, but the parameters are {list(space.sites)}."
            )
        values = self._values(start.values)
        for name, site in space.sites.items():
            if name not in values and start.strategy is not None:
                values[name] = start.strategy({"name": name, "fn": site.prior})  # type: ignore[assignment]
        values = {name: value for name, value in values.items() if value is not None}
        if not values:
            return start_from_prior(self.density, 1, grad=grad)
        if len(values) < len(space.sites):
            values = by_name(space.constrain(space.sample_prior(1)[0])) | values
        return start_at(self.density, space.read("The start", space._pack(values)), grad=grad)

    def _values(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        like = torch.empty(0, dtype=self.space.dtype, device=self.space.device)
        return {k: self._maps[k](as_float_tensor(k, v).to(like)) for k, v in params.items()}

    def _convert(self) -> None:
        space = self.density.space
        row = self._row = self.state.position[0].clone()
        self._version = row._version
        self.params = {name: site.free(row) for name, site in space.sites.items()}
        held = [k for k, site in space.sites.items() if self._maps[k] is not site.transform]
        if held:
            values = by_name(space.constrain(row))
            self.params |= {name: values[name] for name in held}

    @torch.no_grad()
    def _restart(self, params: Mapping[str, Tensor]) -> None:
        position = self.space.read("params", self.space._pack(self._values(params)))
        self.state = start_at(self.density, position, grad=self.sampler.kernel.needs_grad)
        self._convert()

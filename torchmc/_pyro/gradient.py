"""Finding out whether autograd sees all of a model."""

from functools import cached_property

import torch
from torch import Tensor

from torchmc._core.rng import seeded
from torchmc._pyro.space import ModelSpace


class HasGradient:
    """True if autograd gives the model's gradient.

    The answer can cost runs with gradients, so it is found only when something asks. A model that
    takes values out of torch may only be logging them or branching on them, so such a model is
    judged by comparing autograd with finite differences along one direction.
    """

    def __init__(self, space: ModelSpace) -> None:
        self.space = space

    def __bool__(self) -> bool:
        return not self.space.layout.cuts or self._matches_differences

    @cached_property
    def _matches_differences(self) -> bool:
        space = self.space
        eps = max(torch.finfo(latent.dtype).eps for latent in space.layout.latents.values())
        with seeded(0, space.device):
            step = torch.randn_like(space.first) * space.first.abs().clamp(min=1) * eps ** (1 / 3)

            def at(multiple: Tensor | float) -> Tensor:
                return torch.add(*space.densities((space.first + multiple * step)[None]))[0]

            try:
                with torch.enable_grad():
                    zero = step.new_zeros((), requires_grad=True)
                    centre = at(zero)
                    (slope,) = torch.autograd.grad(centre + 0 * zero, zero)
            except RuntimeError:  # as .numpy() raises on a tensor with a gradient
                return False
            with torch.no_grad():
                near, far = (at(1) - at(-1)) / 2, (at(2) - at(-2)) / 4
        error = 4 * (near - far).abs() + 10 * eps * centre.abs() + 1e-3 * near.abs()
        # NaN gives the benefit of the doubt: a wrong gradient makes a kernel slow, not inexact.
        return not (slope - near).abs() > error

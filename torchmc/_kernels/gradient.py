"""What MALA and HMC share: a step size and a mass matrix."""

import torch
from torch import Tensor

from torchmc._adapt.gradient import require_gradient
from torchmc._adapt.scale_search import guess_scales
from torchmc._checks import check_choice, check_fraction, check_memory, check_positive
from torchmc._kernels.metropolis import MetropolisHastings
from torchmc._state import CONTEXT, State

_DENSE_UP_TO = 100


class GradientKernel(MetropolisHastings):
    """A kernel that follows the gradient in whitened coordinates `z`, where `x = factor @ z`.

    Attributes:
        step_size: `[]`, in whitened coordinates.
        factor: `[D, D]`, or `[D]` if diagonal. The inverse mass matrix is `factor @ factor.T`.
    """

    needs_grad = True
    _fixed_shapes = True
    step_size: Tensor
    factor: Tensor

    def __init__(self, step_size: float | None, mass: str, target_accept: float) -> None:
        super().__init__()
        self._step_size = None if step_size is None else check_positive("step_size", step_size)
        self.target_accept = check_fraction("target_accept", target_accept)
        self.mass = check_choice("mass", mass, ("auto", "diagonal", "dense", "identity"))
        if mass == "auto" and step_size is not None:
            self.mass = "identity"

    def setup(self, state: State) -> None:
        if CONTEXT not in state.extras and self._adapter() is None:
            require_gradient(self, state)
        position = state.position
        dim = position.shape[1]
        factor = torch.ones_like(position[0]) if self.mass == "identity" else guess_scales(position)
        if self.mass == "dense" or (self.mass == "auto" and dim <= _DENSE_UP_TO):
            remedy = "Pass mass='diagonal'."
            check_memory("Tuning a dense mass matrix", 128 * dim * dim, position.device, remedy)
            factor = factor.diag()
        step_size = self._step_size or 0.5 * dim**-0.25
        self._keep(step_size=position.new_full((), step_size), factor=factor)

    def _tuning(self) -> dict:
        """The arguments of this kernel's adapter."""
        return {
            "target_accept": self.target_accept if self._step_size is None else None,
            "learn_factor": self.mass != "identity",
        }

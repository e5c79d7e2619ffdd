"""The first particles, and the refusals that go with them."""

import math

from torch import Tensor

from torchmc._core.state import State
from torchmc._spaces.space import Space
from torchmc._targets.density import Density
from torchmc._targets.roulette import SignedTarget
from torchmc._targets.target import NoPriorError, Target

# With no budget, the batches of first draws in which to look for some likelihood: about as many
# as a whole run takes.
MOST_BATCHES = 30
_REMEDY = (
    "Give every parameter a proper prior, as in Target(log_likelihood, prior), or use "
    "importance_sample with a proposal."
)


def prior_space(target: Target) -> Space:
    """The parameters of a target whose prior the particles are to start from."""
    if isinstance(target, SignedTarget):
        raise ValueError("A SignedTarget can be negative, and weights cannot; use sample.")
    try:
        return target._space()
    except NoPriorError:
        raise NoPriorError(
            f"Particles start from the prior, and there is none. {_REMEDY} If the target is a "
            "Pyro model, pass PyroTarget(model)."
        ) from None


def draw_prior(space: Space, count: int) -> Tensor:
    """`[count, D]` draws from the prior, which must exist and be proper."""
    return space.sample_proper_prior(count, _REMEDY)


def check_weights(density: Density, state: State, log_weights: Tensor, when: str) -> None:
    """Refuse weights that are all zero."""
    density.raise_on_infinite()
    if not (log_weights > -math.inf).any():
        cause = "NaN or -inf" if density.tally.fault_counts[0] else "-inf"
        raise ValueError(
            f"Every weight is zero {when}: the log density is {cause} at every "
            f"particle, such as {density.space.describe(state.position[0])}. "
            "Check the likelihood there, raise num_particles, or start closer to the data."
        )

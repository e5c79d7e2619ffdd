"""What KernelHMC had learned in format 2 is dropped, and its evaluations are kept to learn from.

The kernel is exact for any surrogate, so the draws so far stay valid beside those of a new fit.
"""

from typing import Any

import torch
from torch import Tensor

from torchmc._core.stateful import keys

_OF_KERNEL = keys("shear jumps mass_root leap reach num_leaps num_segments")
_OF_REGRESSION = keys(
    "bending centre whitening low high dim error active walled width rank trained_on barren_on",
    "unscaled_on quartic_on terms walls tails chart",
)
_OF_LEARNER = keys("spread surprises stock settled last_fit next_fit exact stickiness")
_CHART = "axis", "knee", "growth", "reads", "writes", "shares", "mouth", "neck"


def from_format_2(resume: dict[str, Any], kind: str) -> dict[str, Any]:
    """The entry "resume" of a run of any `kind` that may hold this kernel or its surrogate."""
    new, tuning = _without_fits(resume), resume.get("tuning", {})
    chart = tuning.get("kernel", {}).get("surrogate", {}).get("chart")
    if chart and "learner" in tuning.get("adapter", {}):
        learner = new["tuning"]["adapter"]["learner"]
        for history in learner["evaluated"], learner["visited"]:
            history["rows"] = _uncharted(history["rows"], chart)
    if kind == "chains":
        new["tuning"] |= {"search": {"done": True}, "stale": _has_kernel_hmc(tuning)}
    return new


def _has_kernel_hmc(saved: Any) -> bool:
    return type(saved) is dict and ("shear" in saved or any(map(_has_kernel_hmc, saved.values())))


def _without_fits(saved: Any) -> Any:
    if type(saved) is not dict:
        return saved
    dropped, changed = {}, dict[str, Any]()
    if {"shear", "mass_root"} <= set(saved):
        dropped = _OF_KERNEL
    elif {"terms", "bending"} <= set(saved):
        dropped = _OF_REGRESSION
    elif {"evaluated", "visited", "settled"} <= set(saved):
        dropped = _OF_LEARNER
    elif {"learner", "followed"} <= set(saved):
        changed = {"started": True, "on_trial": False, "done": False}
    elif {"guide", "guided"} <= set(saved):
        changed = {"guided": False}
    return {key: _without_fits(part) for key, part in saved.items() if key not in dropped} | changed


def _uncharted(rows: Tensor, chart: dict[str, Tensor]) -> Tensor:
    """Rows of points, log prior and log likelihood, from a funnel's coordinates to the target's."""
    points, log_prior, log_likelihood = rows.tensor_split([-2, -1], 1)
    layers = list(zip(*(chart[key] for key in _CHART), strict=True))
    for axis, knee, growth, reads, writes, shares, mouth, neck in reversed(layers):
        scale = (points @ axis)[:, None]
        varying = shares * (growth[0] + growth[1] * scale).clamp(-50, 50).exp()
        precisions, lengths = varying + 1 - shares, points @ reads
        offsets = (lengths - mouth.lerp(neck, shares)) * precisions.rsqrt()
        points = points + (mouth.lerp(neck, varying / precisions) + offsets - lengths) @ writes
        log_prior = log_prior + precisions.log().sum(1, keepdim=True) / 2
        if knee > 0:
            points = torch.where(axis > 0, knee * scale.sinh(), points)
            log_prior = log_prior - (knee * scale.cosh()).log()
    return torch.cat([points, log_prior, log_likelihood], 1)

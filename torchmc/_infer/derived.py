"""A model's derived quantities at the draws: as they were evaluated, or else learned."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._infer.answer import Answer
from torchmc._infer.course import Course
from torchmc._learn.evaluated import Evaluated
from torchmc._learn.local import Local
from torchmc._targets.costly import CostlyTarget
from torchmc.surrogates._emulators.outputs import always_positive, fit_codec
from torchmc.surrogates._emulators.process import fit_process

# The newest rows of a region that are learned from: the last check's, as far as they go.
_ROWS = 1000
# A mean error of this many posterior sds moves a probability by 0.04 at most.
_ALLOWED = 0.1


def derived_at(
    course: Course, answer: Answer | None, kept: Tensor
) -> tuple[dict[str, Tensor], list[str]]:
    """The quantities at the answer's `kept` draws, and the names of those that resist learning."""
    target = course.model.density.target
    if answer is None or not isinstance(target, CostlyTarget):
        return {}, []
    layout, table = target.archive._layout("derived"), course.evaluator.table
    if not table.derived.shape[1]:
        return {}, []
    sources = answer.sources[kept]
    real = _widened(answer.verdict.sample.rows.derived, layout.size)[sources]
    if answer.estimate.exact:
        return layout.unpack(real), []
    real[sources < 0] = math.nan
    table = table._replace(derived=_widened(table.derived, layout.size))
    owner, learned = answer.check.atlas.log_joint(table.points).argmax(0), {}
    for name, columns in layout.columns.items():
        rows = table._replace(derived=table.derived[:, columns])
        if (values := _learn(course, answer, kept, rows, owner, real[:, columns])) is not None:
            learned[name] = values.reshape(-1, *layout.shapes[name])
    return learned, [name for name in layout.shapes if name not in learned]


def _widened(flat: Tensor, size: int) -> Tensor:
    return pad(flat, (0, size - flat.shape[1]), value=math.nan)


def _learn(
    course: Course, answer: Answer, kept: Tensor, table: Evaluated, owner: Tensor, real: Tensor
) -> Tensor | None:
    """`[N, K]` at the draws; None if rows that are left out in turn are predicted too poorly.

    Args:
        real: `[N, K]`, at the draws that were evaluated; NaN at the others.
    """
    model, atlas = course.model, answer.check.atlas
    points, regions, _, weights = (part[kept] for part in answer.draws)
    values = real.clone()
    misses = torch.zeros_like(values[0])
    for index, patch in enumerate(atlas.patches):
        if not (answer.estimate.emulated[index] and (wanted := regions == index).any()):
            continue
        own = (owner == index) & (table.log_density > patch.floor - model.dim)
        rows = table.take((own & table.derived.isfinite().all(1)).nonzero()[-_ROWS:, 0])
        if patch.local is None or len(rows.points) < 3:
            continue
        slack = (patch.floor - rows.log_density).clamp(min=0) / 10
        inputs = _inputs(course, patch.local, rows.points)
        codec = fit_codec(rows.derived, torch.ones_like(slack), always_positive(rows.derived))
        codes = codec.encode(rows.derived)
        process, residuals = fit_process(inputs, codes, slack)
        values[wanted] = codec.decode(process(_inputs(course, patch.local, points[wanted])))
        errors = (codec.decode(codes - residuals) - rows.derived)[slack <= slack.median()]
        misses += weights[wanted].sum() * errors.abs().mean(0)
    known = values.isfinite().all(1)
    weights = weights * known
    mean = weights @ values.nan_to_num()
    spread = (weights @ (values.nan_to_num() - mean).square()).sqrt()
    accurate = (misses <= _ALLOWED * spread + 1e-9 * mean.abs()).all()
    return values if accurate and weights.sum() > 1 - course.tolerance / 4 else None


def _inputs(course: Course, local: Local, points: Tensor) -> Tensor:
    features = course.model.coordinates.features(points, course.model.slow)
    return (features - local.origin) @ local.whitening

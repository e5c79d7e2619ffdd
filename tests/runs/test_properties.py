"""Shapes, supports and dtypes, through saving, loading and resuming."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs.models import assert_same_chains, run
from torch import distributions as dist

import torchmc as mc

FAMILIES = [
    lambda one: dist.Normal(0 * one, one),
    lambda one: dist.Gamma(2 * one, one),
    lambda one: dist.Uniform(-one, 3 * one),
    lambda one: dist.Beta(2 * one, one),
    lambda one: dist.Dirichlet(one[..., None].expand(*one.shape, 3) * 2),
    lambda one: dist.LKJCholesky(3, 2 * one),
]
parts = st.tuples(st.sampled_from(FAMILIES), st.lists(st.integers(1, 3), max_size=2))


@st.composite
def priors(draw):
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    spec = draw(
        parts | st.dictionaries(st.text(min_size=1, max_size=4), parts, min_size=1, max_size=3)
    )

    def build(family, shape):
        return family(torch.ones(shape, dtype=dtype))

    named = isinstance(spec, dict)
    return {k: build(*part) for k, part in spec.items()} if named else build(*spec), dtype


def as_dict(values):
    return values if isinstance(values, dict) else {"": values}


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    model=priors(),
    kernel=st.sampled_from([None, mc.RandomWalk(), mc.AdaptiveMetropolis(), mc.Kameleon()]),
    black_box=st.booleans(),
    num_chains=st.integers(1, 3),
    num_warmup=st.integers(0, 6),
    num_samples=st.integers(1, 4),
    thin=st.integers(1, 2),
    stop=st.floats(0, 1),
)
def test_a_broken_saved_and_resumed_run_is_the_unbroken_one(
    model, kernel, black_box, stop, **sizes
):
    prior, dtype = model
    calls, limit = [], None

    def log_likelihood(values):
        if len(calls) == limit:
            raise KeyboardInterrupt
        calls.append(None)
        first = next(iter(as_dict(values).values()))
        return -(first.reshape(len(first), -1) ** 2).sum(1)

    target = mc.Target(log_likelihood, prior)
    if black_box:
        target, dtype = mc.BlackBox(log_likelihood, prior, vectorized=True), torch.float64
    whole = run(target, kernel, **sizes)
    assert isinstance(whole.samples, dict) == isinstance(prior, dict)
    for name, part in as_dict(prior).items():
        draws = as_dict(whole.samples)[name]
        lead = (sizes["num_chains"], sizes["num_samples"])
        assert draws.shape == (*lead, *part.batch_shape, *part.event_shape)
        assert draws.dtype == dtype
        assert part.support.check(draws).all()

    with tempfile.TemporaryDirectory() as folder:
        options = {"checkpoint": Path(folder, "run.pt"), "resume": True, **sizes}
        limit = len(calls) + int(stop * (len(calls) - 1))
        with pytest.raises(KeyboardInterrupt):
            run(target, kernel, **options)
        limit = None
        resumed = run(target, kernel, **options)
        assert_same_chains(resumed, whole)
        resumed.save(Path(folder, "copy.pt"))
        assert_same_chains(mc.load(Path(folder, "copy.pt")), whole)

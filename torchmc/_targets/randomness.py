"""Catching a torch target that draws random numbers, and is not declared noisy.

Repeating a point shows that, but costs calls. So it is done only if the first evaluation has moved
a random stream: a global one, or a generator that the target refers to.
"""

import gc
import inspect
import pickle
import random
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._core.rng import generators
from torchmc._evaluations.audit import MOST_TRIES, RandomModelError
from torchmc._evaluations.changes import HARMLESS, RELATIVE_TOLERANCE, Reading, difference
from torchmc._spaces.space import Space
from torchmc._targets.target import Target, Terms

# The search for generators looks at so many objects, and at so many parts of each.
_MOST_OBJECTS, _MOST_PARTS = 500, 50


def first_terms(target: Target, space: Space, position: Tensor, *, jacobian: bool) -> Terms:
    """As `target._terms`, but a target whose value changes from call to call is refused."""
    streams = [np.random, random, *generators(position.device), *_referred_to(target)]
    before = list(map(_state, streams))
    terms = target._terms(space, position, jacobian=jacobian)
    values = terms.log_likelihood
    # A result of the wrong form gets its own message.
    is_proper = isinstance(values, Tensor) and values.shape == position.shape[:1]
    if before == list(map(_state, streams)) or not is_proper:
        return terms
    # A batch of another size is compared only with itself. A function may squeeze one row away.
    rows = (values + terms.log_prior).isfinite().nonzero()[:1, 0].repeat(min(2, len(position)))
    if not len(rows):
        return terms
    point, count, seen = position.detach()[rows], terms.num_calls, list[Reading]()
    while len(seen) <= MOST_TRIES and (len(seen) < 2 or seen[0].value != seen[-1].value):
        with torch.no_grad():
            again = target._terms(space, point, jacobian=jacobian)
        count += again.num_calls
        seen.append(Reading(again.log_likelihood.flatten()[0].item()))
        if words := difference(seen[0], seen[-1], HARMLESS, RELATIVE_TOLERANCE):
            raise RandomModelError.at(space.describe(point[0]), words)
    return terms._replace(num_calls=count)


def _state(stream: Any) -> Any:
    if isinstance(stream, torch.Generator):
        return stream.get_state().numpy().tobytes()
    if stream is random or isinstance(stream, random.Random):
        return stream.getstate()
    is_new = isinstance(stream, np.random.Generator)
    return pickle.dumps(stream.bit_generator.state if is_new else stream.get_state(legacy=False))


def _referred_to(target: Target) -> Iterator[Any]:
    """The generators among the objects that lie nearest to `target`."""
    kinds = np.random.Generator, np.random.RandomState, torch.Generator
    found, seen = [target], {id(target)}
    for value in found:
        if isinstance(value, kinds) or type(value) is random.Random:
            yield value
        elif len(found) < _MOST_OBJECTS:
            parts = {id(part): part for part in islice(_parts(value), _MOST_PARTS)}
            found += [part for key, part in parts.items() if key not in seen]
            seen.update(parts)


def _parts(value: Any) -> Iterable[Any]:
    if inspect.isfunction(value):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        cells = [gc.get_referents(cell) for cell in value.__closure__ or ()]
        return chain(*cells, value.__defaults__ or (), named)
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if type(value) in (dict, list, tuple):
        return value.values() if isinstance(value, dict) else value
    if inspect.ismodule(value) or inspect.isclass(value) or isinstance(value, Tensor):
        return ()
    methods = [inspect.getattr_static(value, name, None) for name in ("forward", "__call__")]
    return *methods, *getattr(value, "__dict__", {}).values()

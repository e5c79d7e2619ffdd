"""Format 1 saved tuning as torch's `state_dict`, whose keys are the attributes' private names."""

from collections.abc import Mapping
from typing import Any

from torchmc._core.stateful import bare, keys

_OF_LEARNER = keys("evaluated visited level calm settled spread last_fit next_fit exact")


def from_format_1(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the `state_dict` of a sampler, a population or a part of one into what `save` gives."""
    nested: dict[str, Any] = {}
    for path, value in flat.items():
        head, dot, rest = path.partition(".")
        if dot:
            nested.setdefault(head, _Child())[rest] = value
        elif head == "_extra_state" and type(value) is dict:
            nested |= value
        else:
            nested[head] = value
    saved = {
        bare(name, nested): from_format_1(value) if isinstance(value, _Child) else value
        for name, value in nested.items()
    }
    if {"followed", *_OF_LEARNER} <= set(saved):  # the adapter of KernelHMC
        saved["learner"] = {key: saved.pop(key) for key in _OF_LEARNER}
    return saved


class _Child(dict[str, Any]):
    """The entries of a submodule, as opposed to an attribute that is a dict."""

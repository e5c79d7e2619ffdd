"""A module whose whole tuning state, of any shape, round-trips through `state_dict`."""

import copy
from typing import Any

from torch import Tensor, nn


class Stateful(nn.Module):
    """Base of kernels, adapters and surrogates.

    Everything that changes during a run is declared with `_keep`. Loading a `state_dict` replaces
    buffers instead of copying into them, because histories and fits change shape as they grow.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kept: list[str] = []

    def _keep(self, **values: Any) -> None:
        """Set attributes that are saved: tensors, or numbers, strings and lists of them."""
        for name, value in values.items():
            if isinstance(value, Tensor):
                self.register_buffer(name, value)
                continue
            setattr(self, name, value)
            if name not in self._kept:
                self._kept.append(name)

    def get_extra_state(self) -> dict[str, Any]:
        return {name: copy.deepcopy(getattr(self, name)) for name in self._kept}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._keep(**copy.deepcopy(state))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kw: Any) -> None:
        for name, buffer in self._buffers.items():
            saved = state_dict.get(prefix + name)
            if buffer is not None and saved is not None:
                self._buffers[name] = saved.to(buffer.device, copy=True)
        super()._load_from_state_dict(state_dict, prefix, *args, **kw)

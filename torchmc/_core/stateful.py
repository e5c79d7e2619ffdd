"""Modules whose whole tuning, of any shape, can be saved under keys that outlive their code."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

_EXTRA = "_extra_state"


def keys(*names: str, **renamed: str) -> dict[str, str]:
    """For `Stateful._keys`: each key in a file, and the attribute that it holds.

    Args:
        names: Attributes, apart by spaces, whose keys are their names less any leading underscore.
        renamed: `key=attribute` for the others.
    """
    return {name.lstrip("_"): name for name in " ".join(names).split()} | renamed


class Stateful(nn.Module):
    """Base of kernels, adapters and surrogates.

    Everything that changes during a run is declared with `_keep`. Loading replaces buffers instead
    of copying into them, because histories and fits change shape as they grow.

    Attributes:
        _keys: The keys under which `save` puts what this class adds to its bases, submodules too.
            They are part of the file format: an attribute may be renamed, and its key may not.
        _retired: Keys, apart by spaces, that older files hold and that are no longer read.
    """

    _keys: ClassVar[dict[str, str]] = {}
    _retired: ClassVar[str] = ""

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

    def _make_room(self, saved: Mapping[str, Any]) -> None:
        """Before `restore`, add the submodules that `saved` has and a new instance lacks."""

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


def save(module: nn.Module) -> dict[str, Any]:
    """The state of `module` in nested dicts. Its tensors are not copied."""
    return {
        key: save(part) if isinstance(part, nn.Module) else part
        for key, (_, part) in _parts(module).items()
    }


def restore(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """Load what `save` gave. A declared key that is younger than the file keeps its first value.

    Raises:
        KeyError: If `saved` belongs to a module of another kind.
    """
    module.load_state_dict(_as_state_dict(module, saved, ""))


def bare(name: str, siblings: Collection[str]) -> str:
    """The key of an attribute that no class declares, such as a user's own buffer."""
    return name if name.lstrip("_") in siblings else name.lstrip("_")


def declared_keys(kind: type) -> dict[str, str]:
    """The `_keys` of a class and its bases."""
    return {k: name for base in kind.__mro__ for k, name in vars(base).get("_keys", {}).items()}


def _parts(module: nn.Module) -> dict[str, tuple[str, Any]]:
    """By key, the name and value of each saved attribute and submodule."""
    own: dict[str, Any] = {}
    module._save_to_state_dict(own, "", keep_vars=False)
    if type(own.get(_EXTRA)) is dict:
        own |= {f"{_EXTRA}.{name}": value for name, value in own.pop(_EXTRA).items()}
    own |= {name: child for name, child in module._modules.items() if child is not None}
    names = {path: path.removeprefix(f"{_EXTRA}.") for path in own}
    key_of = {name: key for key, name in declared_keys(type(module)).items()}
    return {
        key_of.get(name) or bare(name, names.values()): (path, own[path])
        for path, name in names.items()
    }


def _as_state_dict(module: nn.Module, saved: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    if isinstance(module, Stateful):
        module._make_room(saved)
    # A user's own module may gain buffers and extra state as a run goes on.
    foreign = not type(module).__module__.startswith("torchmc.")
    own_extra = type(module).get_extra_state not in _USUAL_EXTRA_STATE
    parts, state = _parts(module), module.state_dict(prefix=prefix)
    if missing := set(parts) - set(saved) - set(declared_keys(type(module))):
        raise KeyError(f"{prefix}{min(missing)}")
    for key, value in saved.items():
        if key in getattr(module, "_retired", "").split():
            continue
        if foreign and key not in parts:
            parts[key] = f"{_EXTRA}.{key}" if own_extra else key, None
            if not own_extra and isinstance(value, Tensor):
                module.register_buffer(key, value)
        path, part = parts[key]
        if isinstance(part, nn.Module):
            state |= _as_state_dict(part, value, f"{prefix}{path}.")
        elif path.startswith(f"{_EXTRA}."):
            state[prefix + _EXTRA] = state[prefix + _EXTRA] | {path.partition(".")[2]: value}
        else:
            state[prefix + path] = value
    return state


_USUAL_EXTRA_STATE = Stateful.get_extra_state, nn.Module.get_extra_state

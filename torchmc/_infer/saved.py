"""The saved form of a course. Nothing in it is ever changed in place, so nothing is copied."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmc._infer.check import Check, Design
from torchmc._infer.course import Course
from torchmc._infer.model import Model
from torchmc._infer.peak import Peak
from torchmc._infer.search import Search
from torchmc._learn.atlas import Atlas
from torchmc._learn.coordinates import Coordinates
from torchmc._learn.doubt import Doubt
from torchmc._learn.local import Local
from torchmc._learn.mixture import Mixture
from torchmc._learn.patch import Patch
from torchmc._learn.pool import Pool
from torchmc.surrogates._emulators.network import Network
from torchmc.surrogates._emulators.outputs import Codec
from torchmc.surrogates._emulators.process import Process

# The keys of the file. Each names an attribute, and an argument, of its class. One that is younger
# than a file takes its default.
_KEYS: dict[type, tuple[str, ...]] = {
    Coordinates: ("centre", "scale", "periodic", "flat", "spans"),
    Peak: ("point", "value", "factor", "hits", "flat"),
    Mixture: ("shares", "centres", "factors"),
    Codec: ("logged", "centre", "scale", "basis"),
    Process: ("metric", "anchors", "loads", "polynomial"),
    Network: ("layers", "squares"),
    Local: ("origin", "whitening", "regression", "codec", "fence", "rivalled", "doubt"),
    Doubt: ("log_size", "power"),
    Patch: (
        "mixture",
        "origin",
        "log_mass",
        "floor",
        "peaks",
        "local",
        "age",
        "offset",
        "distance",
    ),
    Pool: ("points", "owner", "log_proposal", "log_density", "size"),
    Design: ("levels", "log_scale", "top"),
}
_CLASSES = {kind.__name__.lower(): kind for kind in _KEYS}


def moved(value: Any, device: torch.device) -> Any:
    """Nested dicts and lists, with their tensors on `device`."""
    if isinstance(value, Mapping):
        return {key: moved(part, device) for key, part in value.items()}
    if isinstance(value, list):
        return [moved(part, device) for part in value]
    return value.to(device) if isinstance(value, Tensor) else value


def _pack(value: Any) -> Any:
    if type(value) not in _KEYS:
        return value
    parts = {key: _pack(getattr(value, key)) for key in _KEYS[type(value)]}
    return {"class": type(value).__name__.lower(), **parts}


def _unpack(saved: Any) -> Any:
    if not isinstance(saved, Mapping):
        return saved
    kind = _CLASSES[saved["class"]]
    return kind(**{key: _unpack(saved[key]) for key in _KEYS[kind] if key in saved})


def pack_coordinates(coordinates: Coordinates) -> dict[str, Tensor]:
    return {key: getattr(coordinates, key) for key in _KEYS[Coordinates]}


def _pack_search(search: Search) -> dict[str, Any]:
    return {
        "peaks": [_pack(peak) for peak in search.peaks],
        "num_climbs": search.num_climbs,
        "last_news": search.last_news,
        "tried": search.starts.tried,
        "starts": search.open_starts(),
        "num_drawn": search.starts.num_drawn,
    }


def _restore_search(search: Search, saved: Mapping[str, Any]) -> None:
    search.peaks = [_unpack(peak) for peak in saved["peaks"]]
    search.num_climbs, search.last_news = saved["num_climbs"], saved["last_news"]
    search.starts.tried, search.starts.num_drawn = saved["tried"], saved["num_drawn"]
    search.starts.suggest(saved["starts"])


def _pack_atlas(atlas: Atlas | None) -> dict[str, Any] | None:
    if atlas is None:
        return None
    return {"patches": [_pack(patch) for patch in atlas.patches], "growth": atlas.growth}


def _unpack_atlas(model: Model, saved: Mapping[str, Any] | None) -> Atlas | None:
    if saved is None:
        return None
    return Atlas(model, [_unpack(patch) for patch in saved["patches"]], saved["growth"])


def _pack_check(check: Check | None) -> dict[str, Any] | None:
    if check is None or not check.asked:
        return None
    return {
        "atlas": _pack_atlas(check.atlas),
        "design": _pack(check.design),
        "asked": _pack(check.picks.take(slice(check.asked))),
        "cut_off": check.cut_off,
    }


def _unpack_check(course: Course, saved: Mapping[str, Any] | None) -> Check | None:
    if saved is None:
        return None
    atlas = _unpack_atlas(course.model, saved["atlas"])
    assert atlas is not None
    check = Check(atlas, _unpack(saved["design"]))
    check.cut_off = saved.get("cut_off", 0.0)
    check.ask_again(course.evaluator, _unpack(saved["asked"]))
    return check


def pack_course(course: Course) -> dict[str, Any]:
    return {
        "search": _pack_search(course.search),
        "num_mapped": course.num_mapped,
        "atlas": _pack_atlas(course.atlas),
        "check": _pack_check(course.check),
        "previous": _pack_check(course.previous),
        "learned": course.pace.learned,
        "level": course.level,
        "num_searched": course.num_searched,
        "num_examined": course.num_examined,
        "num_grown": course.pace.num_grown,
        "restless": course.pace.restless,
        "path": list(course.path),
        "distances": list(course.pace.distances),
    }


def restore_course(course: Course, saved: Mapping[str, Any]) -> None:
    _restore_search(course.search, saved["search"])
    course.atlas = _unpack_atlas(course.model, saved["atlas"])
    course.check = _unpack_check(course, saved["check"])
    course.previous = _unpack_check(course, saved["previous"])
    if course.check and course.previous:
        course.check.before = course.previous.atlas
    course.num_mapped, course.pace.learned = saved["num_mapped"], saved["learned"]
    course.level, course.num_searched = saved["level"], saved["num_searched"]
    course.num_examined = saved["num_examined"]
    course.pace.num_grown, course.pace.restless = saved["num_grown"], saved["restless"]
    course.path, course.pace.distances = list(saved["path"]), list(saved["distances"])

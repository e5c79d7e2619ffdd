"""From format 1 to format 2. Results and rows stay as they are; "resume" is laid out anew."""

from typing import Any

from torchmc._storage.tuning_1 import from_format_1

_EXTRA = "_extra_state"


def upgrade(contents: dict[str, Any]) -> dict[str, Any]:
    if contents.get("resume") is None or contents["kind"] not in ("chains", "particles"):
        return contents
    rewrite = _chains if contents["kind"] == "chains" else _particles
    return {**contents, "resume": rewrite(contents["resume"])}


def _chains(old: dict[str, Any]) -> dict[str, Any]:
    return {
        **{
            key: old[key] for key in ("plan", "start", "state", "sampling_steps", "diverged", "rng")
        },
        "identity": old["origin"]["identity"],
        "prior": {"point": old["start"]["position"][:1], "log_density": old["origin"]["prior"]},
        "tally": _own(old["tally"]),
        "warmup": _own(old["warmup"]),
        "compiler": _own(old["compiler"])["level"],
        "tuning": from_format_1(old["sampler"]),
    }


def _particles(old: dict[str, Any]) -> dict[str, Any]:
    run, population = _own(old["run"]), _under(old["run"], "population.")
    tuning = {k: v for k, v in population.items() if k.startswith(("kernel", "adapter", "noise"))}
    return {
        **{key: old[key] for key in ("identity", "state", "rng")},
        "prior": {"point": old["point"], "log_density": old["prior"]},
        "tally": _own(_under(population, "tally.")),
        "log_weights": run.pop("log_weights"),
        "rounded": run.pop("rounded"),
        "drawn": len(old["state"]["position"]),
        "course": {**run, "archived": 0},
        "population": {
            **_own(population),
            "memory": 0.0,
            "evidence": _own(_under(population, "evidence.")),
            "mixing": _own(_under(population, "mixing.")),
        },
        "tuning": from_format_1(tuning),
    }


def _under(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def _own(state: dict[str, Any]) -> dict[str, Any]:
    """The tensors and the other values of a module itself, without those of its parts."""
    tensors = {key: value for key, value in state.items() if "." not in key and key != _EXTRA}
    return {**tensors, **state.get(_EXTRA, {})}

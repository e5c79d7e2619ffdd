"""Opening a saved result."""

from typing import Any

from torchmc._results.chains import Chains
from torchmc._results.particles import Particles
from torchmc._results.posterior import Posterior
from torchmc._storage.files import PathLike, as_path
from torchmc._storage.journal import read_with_rows

_CLASSES: dict[str, type[Chains | Particles]] = {
    "chains": Chains,
    "particles": Particles,
    "posterior": Posterior,
}


def load(path: PathLike) -> Any:
    """Open a saved result or a checkpoint, finished or not, as the class that its driver gave.

    Tensors arrive on the CPU. No code in the file is run, and the target is not needed.

    Example:
        >>> print(load("run.pt").summary())
    """
    path = as_path("path", path)
    contents = read_with_rows(path)
    if contents["kind"] not in _CLASSES:
        raise ValueError(
            f"{path} holds {contents['kind']}, which this release cannot open; upgrade torchmc."
        )
    return _CLASSES[contents["kind"]]._from_file(contents)

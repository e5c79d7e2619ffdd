"""The UCI Glass data."""

from importlib.resources import files

import numpy as np
import torch
from torch import Tensor

from torchmc._core.linalg import cholesky

_LAST_WINDOW_TYPE = 4


def load_glass(*, whiten: bool = False) -> tuple[Tensor, Tensor]:
    """Load B. German's Glass Identification data (UCI Machine Learning Repository, CC BY 4.0).

    Args:
        whiten: Centre the inputs and decorrelate them with the Cholesky factor of their sample
            covariance. Each column is then what the columns before it do not explain.

    Returns:
        Inputs `[214, 9]` in float64: the refractive index, then the percentages by weight of the
        oxides of Na, Mg, Al, Si, K, Ca, Ba and Fe. Labels `[214]`: True for window glass.

    Example:
        >>> inputs, is_window = load_glass()
        >>> int(is_window.sum())
        163
    """
    lines = (files("torchmc") / "_data" / "glass.csv").read_text().splitlines()
    table = torch.from_numpy(np.loadtxt(lines, delimiter=",", skiprows=1))
    inputs = table[:, :-1]
    if whiten:
        root = cholesky(inputs.T.cov())
        inputs = torch.linalg.solve_triangular(root, (inputs - inputs.mean(0)).T, upper=False).T
    return inputs.contiguous(), table[:, -1] <= _LAST_WINDOW_TYPE

"""The posterior of a Gaussian process classifier's hyperparameters."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from gpytorch.kernels import Kernel, RBFKernel
from torch import Tensor

from torchmc._core.checks import check_choice, check_int, check_memory
from torchmc._core.rng import seeded
from torchmc._targets.observed import fingerprint
from torchmc._targets.target import Target
from torchmc.gp._approximations import APPROXIMATIONS, expectation_propagation
from torchmc.gp._covariance import Covariance
from torchmc.gp._dataset import Dataset
from torchmc.gp._draws import read_draws, read_values
from torchmc.gp._links import LINKS

# Matrix entries per group of chains: few enough to stay in a CPU's cache, or enough to fill a GPU.
_CPU_ENTRIES = 2**17
_ACCELERATOR_ENTRIES = 2**25
_LIVE_MATRICES = 8
_PREDICTION_ROWS = 256


class GPClassification(Target):
    """The exact posterior of the hyperparameters of a binary Gaussian process classifier.

    The model is `f ~ GP(0, K)` and `p(y_i | f) = F(y_i f_i)`, with `y_i = +-1`. The likelihood of
    the hyperparameters integrates over `f`. It is estimated without bias, by importance sampling
    from a Gaussian approximation, so the approximation affects the sampler's speed and not its
    answer. Draws are a dict of gpytorch's constrained values, such as `"lengthscale"`.

    Args:
        inputs: `[N, D]` or `[N]`: a tensor, array, list or data frame, of at most 10,000 rows.
        labels: `[N]`, of two classes in any coding.
        covariance: A gpytorch kernel, which is copied. Hyperparameters with a registered prior
            are sampled and the others stay fixed. If it has no prior at all, its length scales
            get the default one, `log(lengthscale**2) ~ N(0, variance 5)`. The default is an RBF
            kernel of unit variance with one length scale per input.
        link: F: the logistic function or the normal distribution function.
        approximation: Laplace's method, or expectation propagation, which costs more and gives
            a less noisy estimate.
        num_importance_draws: Draws of `f` per estimate; see `estimator_noise`.
        standardize: Give every input column mean 0 and sd 1. Length scales are then in sds.

    Example:
        >>> target = GPClassification([[0.0], [0.3], [2.0], [2.4]], ["no", "no", "yes", "yes"])
        >>> target({"lengthscale": torch.ones(8, 1)}).shape
        torch.Size([8])
    """

    _differentiable = False

    def __init__(
        self,
        inputs: Any,
        labels: Any,
        covariance: Kernel | None = None,
        *,
        link: Literal["logit", "probit"] = "logit",
        approximation: Literal["laplace", "ep"] = "laplace",
        num_importance_draws: int = 100,
        standardize: bool = True,
    ) -> None:
        data = Dataset(inputs, labels, standardize=standardize)
        dtype, device = data.dtype, data.inputs.device
        with torch.device("cpu"):  # they are set up on the host, whatever the default, and moved
            if covariance is None:
                covariance = RBFKernel(ard_num_dims=data.inputs.shape[1]).to(dtype)
            matrices = Covariance(covariance, data.inputs[:5])
            likelihood = LINKS[check_choice("link", link, LINKS)]()
        super().__init__(prior=matrices.priors, noisy=True)
        self._data, self._covariance = data, matrices
        self._observed = fingerprint([data.signs], count_only=True)  # labels have many codings
        self._link = likelihood
        self._fit = APPROXIMATIONS[check_choice("approximation", approximation, APPROXIMATIONS)]
        self._num_draws = check_int("num_importance_draws", num_importance_draws)
        for parameter in covariance.parameters():
            dtype = torch.promote_types(dtype, parameter.dtype)
            device = parameter.device if device.type == "cpu" else device
        self.to(torch.get_default_device() if device.type == "cpu" else device, dtype)
        self._check_memory(self._num_draws)

    @property
    def classes(self) -> tuple[Any, Any]:
        """The two labels, in sorted order: the columns of `predict_proba`."""
        return self._data.classes

    @torch.no_grad()
    def forward(self, values: Mapping[str, Any]) -> Tensor:
        """Return the log of an unbiased estimate of p(labels), `[C]`, for values `[C, ...]`.

        It is NaN where the covariance matrix is not positive definite.
        """
        estimates = [
            self._fit(self._gram(group), self._link).log_evidence(self._link, self._num_draws)
            for group in self._groups(self._read("values", values))
        ]
        return torch.cat(estimates).to(self._moved.dtype)

    @torch.no_grad()
    def estimator_noise(
        self,
        point: Mapping[str, Any],
        *,
        num_importance_draws: int | None = None,
        num_repeats: int = 100,
        seed: int | None = None,
    ) -> float:
        """Measure the standard deviation of the log likelihood estimate at one point.

        Below about 0.3 the noise costs a sampler little. Above 1 chains stick: use more draws, or
        `approximation="ep"`.

        Args:
            point: One value for each hyperparameter, as in `init`.
            num_importance_draws: A number to try in place of the model's own.
            num_repeats: Estimates to take the standard deviation of.
            seed: Makes the result repeatable, and leaves the caller's random state alone.
        """
        count = self._num_draws if num_importance_draws is None else num_importance_draws
        count = check_int("num_importance_draws", count)
        repeats = range(check_int("num_repeats", num_repeats, minimum=2))
        self._check_memory(count)
        values = self._read("point", point)
        if (found := len(next(iter(values.values())))) != 1:
            raise ValueError(f"point holds {found} points; pass one, such as the posterior median.")
        self._covariance.check_bounds("point", values)
        gram = self._gram(values)
        latent = self._fit(gram, self._link)
        with seeded(seed, gram.device):
            estimates = torch.cat([latent.log_evidence(self._link, count) for _ in repeats])
        if estimates.isnan().any():
            raise ValueError(f"The covariance matrix is not positive definite at {dict(point)}.")
        return estimates.std().item()

    @torch.no_grad()
    def predict_proba(self, inputs: Any, draws: Any, *, max_draws: int = 500) -> Tensor:
        """Class probabilities at new inputs, averaged over hyperparameter draws.

        For each draw the latent function is integrated out by expectation propagation, whichever
        approximation was used for sampling: Laplace's method pulls probabilities towards 1/2.

        Args:
            inputs: `[M, D]`, in the units of the training inputs.
            draws: The result of `sample` or `smc`, or a dict of values with any leading axes.
            max_draws: If there are more draws than this, an evenly spread subset is used.

        Returns:
            `[M, 2]`, with one column for each of `classes`.
        """
        inputs = self._data.rescale(inputs)
        values, weights = read_draws(
            draws, self._covariance.priors, check_int("max_draws", max_draws), inputs.device
        )
        self._covariance.check_bounds("draws", values)
        total = inputs.new_zeros(len(inputs), 2)
        shares = weights.split(self._group_size())
        for group, share in zip(self._groups(values), shares, strict=True):
            total += torch.tensordot(share, self._predict(group, inputs), dims=1)
        if total.isnan().any():
            raise ValueError(
                "The covariance matrix is not positive definite at some of `draws`; pass draws "
                "from this model's posterior."
            )
        return total.to(self._moved.dtype)

    def _predict(self, values: dict[str, Tensor], inputs: Tensor) -> Tensor:
        latent = expectation_propagation(self._gram(values), self._link)
        blocks = []
        for rows in inputs.split(_PREDICTION_ROWS):
            cross = self._covariance.between(values, self._data.inputs, rows)
            cross = cross * self._data.signs[:, None]
            mean = (latent.weights[:, None] @ cross).mT
            prior_variance = self._covariance.gram(values, rows).diagonal(dim1=1, dim2=2)
            variance = (prior_variance - latent.explained_variance(cross)).clamp_min(0)
            blocks.append(self._link.average(torch.cat([-mean, mean], 2), variance[..., None])[0])
        return torch.cat(blocks, 1).exp()

    def _read(self, argument: str, values: Any) -> dict[str, Tensor]:
        return read_values(argument, values, self._covariance.priors, self._data.inputs.device)

    def _gram(self, values: dict[str, Tensor]) -> Tensor:
        """The covariance of labels times latents."""
        signs = self._data.signs
        return self._covariance.gram(values, self._data.inputs).mul_(signs).mul_(signs[:, None])

    def _groups(self, values: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Split the chains, so that memory does not grow with their number."""
        size = self._group_size()
        for parts in zip(*(value.split(size) for value in values.values()), strict=True):
            yield dict(zip(values, parts, strict=True))

    def _group_size(self) -> int:
        signs = self._data.signs
        budget = _CPU_ENTRIES if signs.device.type == "cpu" else _ACCELERATOR_ENTRIES
        return max(1, budget // (len(signs) * max(len(signs), self._num_draws)))

    def _check_memory(self, num_draws: int) -> None:
        signs = self._data.signs
        check_memory(
            f"An estimate for {len(signs):,} points from {num_draws:,} importance draws",
            _LIVE_MATRICES * signs.nbytes * max(len(signs), num_draws),
            signs.device,
            "Use fewer points or fewer draws.",
        )

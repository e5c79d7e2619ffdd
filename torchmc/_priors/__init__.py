from torchmc._priors.convert import as_distribution, as_prior, is_prior
from torchmc._priors.periodic import Period, Periodic, period_of
from torchmc._priors.quantiles import cdf, icdf

__all__ = [
    "Period",
    "Periodic",
    "as_distribution",
    "as_prior",
    "cdf",
    "icdf",
    "is_prior",
    "period_of",
]

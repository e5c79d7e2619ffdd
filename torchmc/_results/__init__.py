from torchmc._results.chains import Chains
from torchmc._results.load import load
from torchmc._results.particles import Particles
from torchmc._results.posterior import Posterior
from torchmc._results.summary import Summary
from torchmc._results.warning import SamplingWarning

__all__ = ["Chains", "Particles", "Posterior", "SamplingWarning", "Summary", "load"]

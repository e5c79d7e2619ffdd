from torchmc._targets.blackbox import BlackBox
from torchmc._targets.particle_filter import ParticleFilter
from torchmc._targets.target import Target

__all__ = ["BlackBox", "ParticleFilter", "Target"]

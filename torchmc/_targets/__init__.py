from torchmc._targets.abc import abc_target
from torchmc._targets.blackbox import BlackBox
from torchmc._targets.module import ModuleTarget
from torchmc._targets.particle_filter import ParticleFilter
from torchmc._targets.roulette import SignedTarget, russian_roulette
from torchmc._targets.simulator import Simulator
from torchmc._targets.target import Target

__all__ = [
    "BlackBox",
    "ModuleTarget",
    "ParticleFilter",
    "SignedTarget",
    "Simulator",
    "Target",
    "abc_target",
    "russian_roulette",
]

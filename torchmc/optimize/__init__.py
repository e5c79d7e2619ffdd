"""Local and global optimisation, tests of optimality, and decisions."""

from torchmc.optimize._anneal import anneal, sampling_search
from torchmc.optimize._curvature import SecondDerivativeReport, second_derivative_test
from torchmc.optimize._decision import Decision, decide
from torchmc.optimize._kkt import KKTReport, kkt_report
from torchmc.optimize._map import find_map
from torchmc.optimize._minimize import minimize
from torchmc.optimize._result import Multipliers, Optimum
from torchmc.optimize._search import grid_search, random_search

__all__ = [
    "Decision",
    "KKTReport",
    "Multipliers",
    "Optimum",
    "SecondDerivativeReport",
    "anneal",
    "decide",
    "find_map",
    "grid_search",
    "kkt_report",
    "minimize",
    "random_search",
    "sampling_search",
    "second_derivative_test",
]

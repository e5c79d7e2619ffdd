"""Hamiltonian moves on a learned gradient."""

import math
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist

from torchmc._adapt.base import Adapter
from torchmc._adapt.history import joint_position
from torchmc._adapt.surrogate import SurrogateAdapter
from torchmc._checks import check_choice, check_int, check_positive
from torchmc._kernels.adaptive_metropolis import AdaptiveMetropolis
from torchmc._kernels.metropolis import Move, accept
from torchmc._state import Evaluate, State, where_rows
from torchmc.surrogates._base import Surrogate
from torchmc.surrogates._values.regression import P, ValueRegression, quadratic_size

WALK, SHORT, HOT, FULL = range(4)


class KernelHMC(AdaptiveMetropolis):
    def __init__(self, *, surrogate=None, adaptation="warmup", step_size=None, num_steps=None):
        super().__init__()
        self.surrogate = ValueRegression() if surrogate is None else surrogate
        self.adaptation = check_choice("adaptation", adaptation, ("warmup", "vanishing"))
        self._plain = None if step_size is None else (step_size, num_steps)
        self._fixed = self.surrogate.fitted

    def setup(self, state):
        super().setup(state)
        joint = joint_position(state)
        self._keep(
            mass_root=torch.eye(joint.shape[1], state.position.shape[1]).to(joint),
            step_size=joint.new_tensor(0.1),
            reach=joint.new_tensor(1.0),
            shares=joint.new_tensor([1.0, 1.0, 1.0]),
            num_steps=0,
            num_segments=1,
        )

    def proposal(self, state):
        if not self.num_steps and self._plain is None:
            return super().proposal(state)
        count, dim = state.position.shape
        zero = self.mass_root.new_zeros(count, self.num_segments, dim)
        return dist.Independent(dist.Normal(zero, zero + 1, validate_args=False), 2, validate_args=False)

    def _move(self, state, evaluate):
        if self._plain is not None:
            return self._plain_move(state, evaluate)
        if not self.num_steps:
            return super()._move(state, evaluate)
        return self._mixed_move(state, evaluate)[0]

    def _plain_move(self, state, evaluate):
        (low, high), (fewest, most) = self._plain
        position = joint_position(state)
        first = momentum = self.proposal(state).sample()[:, 0]
        size = low + (high - low) * torch.rand_like(position[:, :1])
        length = torch.randint_like(size, fewest, most + 1)
        force = self.surrogate.gradient(position) @ self.mass_root
        for i in range(most):
            step = size * (length > i)
            momentum = momentum + step / 2 * force
            position = position + step * momentum @ self.mass_root.T
            force = self.surrogate.gradient(position) @ self.mass_root
            momentum = momentum + step / 2 * force
        end = position[:, : first.shape[1]].to(state.position)
        return Move(evaluate(end, state.beta), ((first.square() - momentum.square()).sum(1) / 2).to(end))

    def _mixed_move(self, state, evaluate):
        momenta = self.proposal(state).sample()
        position = joint_position(state)
        luck = torch.rand_like(position[:, :1])
        kind = (luck > self.shares).sum(1, keepdim=True)
        power = torch.where(kind == HOT, 1 / (1 + P("HT", 1) * 3 / math.sqrt(momenta.shape[2] + 1) * torch.rand_like(luck)), 1.0)
        reach = self.reach * torch.where(kind == SHORT, 0.1 + 0.3 * torch.rand_like(luck), 1.0)
        first = value = self.surrogate._log_density(position)
        for momentum in momenta.unbind(1):
            size = self.step_size * reach * (0.6 + 0.8 * torch.rand_like(luck))
            end, end_value, log_ratio = self._segment(position, value, momentum, size, power, self.num_steps)
            accepted = accept(log_ratio)
            position, value = where_rows(accepted, end, position), torch.where(accepted, end_value, value)
        walk = kind[:, 0] == WALK
        walked = state.position + self.scale * torch.randn_like(state.position) @ self.scale_tril.T
        end = where_rows(walk, walked, position[:, : walked.shape[1]].to(walked))
        correction = torch.where(walk, 0.0, power[:, 0] * (first - value))
        return Move(evaluate(end, state.beta), correction.to(end)), kind[:, 0]

    def _segment(self, position, value, momentum, size, power, num_steps):
        kick = size * power
        end, last = position, momentum.addcmul(kick, self._force(position), value=0.5)
        for _ in range(num_steps):
            end, last, force = self._leapfrog(end, last, size, kick)
        last = last.addcmul(kick, force, value=-0.5)
        end_value = self.surrogate._log_density(end)
        return end, end_value, power[:, 0] * (end_value - value) + (momentum.square() - last.square()).sum(1) / 2

    def _force(self, position):
        return self.surrogate._gradient(position) @ self.mass_root

    def _leapfrog(self, position, momentum, size, kick):
        position = torch.addmm(position, size * momentum, self.mass_root.T)
        force = self._force(position)
        return position, momentum.addcmul(kick, force), force

    def _trajectory(self, position, num_steps, momentum=None):
        position = position.double()
        if momentum is None:
            momentum = torch.randn_like(position[:, : self.mass_root.shape[1]])
        size = self.step_size
        momentum = momentum + size / 2 * self._force(position)
        path = [position]
        for _ in range(num_steps - 1):
            position, momentum, _ = self._leapfrog(position, momentum, size, size)
            path.append(position)
        return torch.stack(path)

    def _adapter(self):
        if self._plain is not None and self._fixed:
            return None
        return SurrogateAdapter(noisy=self._noisy)

    def _suggest_chains(self, dim, max_evaluations):
        return 8 if max_evaluations is None else max(4, min(int(P("CH", 24)), max_evaluations // 500))

    def _suggest_warmup(self, dim, num_chains, max_evaluations):
        needed = int(1.5 * min(quadratic_size(dim), 8000)) + 30 * dim + 500
        if max_evaluations is None:
            return max(100, max(needed, min(4000, 500 * dim + 1000)) // num_chains)
        share = min(max_evaluations // 4, 12_000 + 2 * needed)
        return max(share, min(needed, int(0.45 * max_evaluations))) // num_chains

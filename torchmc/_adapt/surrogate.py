"""Warm-up of KernelHMC."""

import math
import time

import torch

from torchmc._adapt.covariance import shrunk_covariance, cholesky_or
from torchmc._adapt.history import History
from torchmc._adapt.scale import AcceptanceControl
from torchmc._adapt.stragglers import regroup
from torchmc._adapt.walk import WalkAdapter
from torchmc._kernels.metropolis import metropolis
from torchmc._state import select, shift_ratio
from torchmc.surrogates._values.regression import P, quadratic_size, relevance


class SurrogateAdapter(WalkAdapter):
    def __init__(self, *, noisy):
        super().__init__(dense=True, noisy=noisy)

    def setup(self, kernel, state):
        super().setup(kernel, state)
        dim = state.position.shape[1]
        capacity = max(6000, 2 * min(quadratic_size(dim), 8000))
        self.evaluated, self.visited = History(state, capacity), History(state, 4000)
        self.evaluated.append(state)
        self._keep(next_fit=0, last_fit=0, level=-math.inf, bias=0.0, calm=0, stats=torch.zeros(3, 4, dtype=torch.float64, device=state.position.device), followed=0)

    def step(self, kernel, state, evaluate, phase):
        count, dim = state.position.shape
        self.bias = phase.noise_bias
        if not kernel.num_steps or kernel._plain:
            was = self.searching
            if kernel._plain:
                new, info = kernel.step(state, evaluate)
                self.update(kernel, state, new, info)
                self.searching = False
            else:
                new, info = super().step(kernel, state, evaluate, phase)
            if was:
                self.evaluated.append(info.proposed)
            if not kernel.surrogate._uses_values:
                ready = phase.progress > 0.3 and len(self.visited) > 20
            else:
                ready = len(self.visited) >= min(1.3 * quadratic_size(dim), 5 * dim) + 10
            if self.searching or not ready:
                return new, info
        else:
            move, kind = kernel._mixed_move(state, evaluate)
            new, info = metropolis(state, move)
            self.update(kernel, state, new, shift_ratio(info, self.bias), kind, info.accept_prob)
            if phase.progress < 0.7:
                climb = info.proposed.log_prob > state.log_prob + 3 + math.sqrt(dim)
                new = regroup(select(climb, info.proposed, new), self.bias)
            self._track_covariance(kernel, new, phase)
        total = self.evaluated.total
        left = (1 - phase.progress) * phase.num_steps * count
        if total >= self.next_fit and (left > 0.12 * total or not kernel.num_steps):
            self._retune(kernel, new, total, phase.num_steps * count)
        return new, info

    def update(self, kernel, old, new, info, kind=None, prob=None):
        self.evaluated.append(info.proposed)
        self.visited.append(new)
        if not kernel.num_steps:
            return super().update(kernel, old, new, info)
        accept_prob = info.accept_prob.double()
        if kind is None:
            kind, prob = torch.full_like(accept_prob, 3, dtype=torch.long), accept_prob
        step = torch.linalg.solve_triangular(kernel.scale_tril, (info.proposed.position - old.position).T, upper=False)
        jump = (prob * step.square().mean(0).clamp(max=4)).nan_to_num(0.0)
        rows = torch.stack([torch.ones_like(accept_prob), accept_prob, jump.double()])
        now = torch.zeros_like(self.stats).index_add_(1, kind, rows)
        self.stats += now
        gain = 1.0 / max(len(kind), 8)
        kernel.scale.mul_(((now[1, 0] - self.control.target * now[0, 0]) * min(0.2, 3 * gain)).exp())
        kernel.reach.mul_(((now[1, 3] - P("RT", 0.25) * now[0, 3]) * gain).exp()).clamp_(1e-3, 1)

    def _retune(self, kernel, state, total, planned):
        dim = state.position.shape[1]
        n, a, j = self.stats.tolist()
        acceptance = a[3] / max(n[3], 1)
        old_level = self.level
        self._fit(kernel, state, max(len(state.position), min(total - self.last_fit, 1000) // 2, 10))
        moving = abs(self.level - old_level) > 1 + math.sqrt(dim) / 2
        self.calm = 0 if moving else self.calm + 1
        growth = 1.12 if self.calm < 2 and total < 1500 else 1.35
        if not kernel.surrogate._uses_values:
            growth = 1.5
        self.last_fit, self.next_fit = total, int(growth * total) + dim
        size = int(1.2 * quadratic_size(dim)) + 20 * dim
        if total < size:
            self.next_fit = min(self.next_fit, size)
        useless = n[0] >= 10 and j[0] / n[0] > j[3] / max(n[3], 1)
        self._set_shares(kernel, 0.5 if useless else 0.1, 0.05, P("WH", 0.3))
        if self.calm >= 2 and total > 0.2 * planned and (1 - acceptance) * P("ST", 0.4) < 0.35 * total / (4 * planned - total):
            self.done = True
        if P("V", 0):
            print(f"{total:5} lvl {self.level:9.1f} acc {acceptance:.2f} hot {a[2]/max(n[2],1):.2f} reach {kernel.reach:.2f} eps {kernel.step_size:.3f} L {kernel.num_steps}x{kernel.num_segments} {self.took:.2f}s", getattr(kernel.surrogate, "_info", ""))
        self.stats *= 0.1

    def _set_shares(self, kernel, *shares):
        kernel.shares.copy_(torch.tensor(shares).cumsum(0))

    def _fit(self, kernel, state, recent):
        t = time.process_time()
        beta, dim = state.beta[0], state.position.shape[1]
        self.level = self.visited.latest(beta, recent)[1].median().item() - self.bias
        surrogate = kernel.surrogate
        if surrogate._uses_values and not kernel._fixed:
            points, values = self.evaluated.latest(beta)
            surrogate._refit(points, values, self.level)
            depths, _ = relevance(values, self.level, dim, 4 * dim + 10)
            cloud = points[(depths <= 1) & values.isfinite()]
            cloud = cloud[-max(min(len(cloud) // 2, 1500), 10 * dim + 20) :]
        else:
            cloud = self.visited.latest(beta, max(recent, int(0.75 * self.visited.total)))[0]
            if not kernel._fixed:
                surrogate.fit(cloud[torch.arange(len(cloud), device=cloud.device).remainder(len(state.position)).argsort(stable=True)])
        self.took = time.process_time() - t
        if kernel._plain:
            return
        self._tune(kernel, cloud, dim)
        kernel.reach.copy_((3 * kernel.reach).clamp(max=1))

    def _tune(self, kernel, cloud, dim):
        own = cloud[:, :dim] - cloud[:, :dim].mean(0)
        if cloud.shape[1] > dim:
            context = cloud[:, dim:] - cloud[:, dim:].mean(0)
            context = context / context.std(0).clamp(min=1e-300)
            if len(cloud) > 3 * context.shape[1]:
                own = own - context @ (torch.linalg.pinv(context, rtol=1e-8) @ own)
        root = cholesky_or(shrunk_covariance(own) if len(own) < 3 * dim or not kernel.surrogate._uses_values else own.T @ own / len(own), kernel.scale_tril.double())
        if kernel.surrogate._uses_values:
            slopes = kernel.surrogate._gradient(cloud)[:, :dim] @ root
            e, v = torch.linalg.eigh(slopes.T.cov().view(dim, dim))
            root = root @ (v * e.clamp(min=P("GC", 4) ** -4) ** -P("FE", 0.25))
        kernel.mass_root[:dim] = root
        # step size
        starts = cloud[torch.randint(len(cloud), (64,), device=cloud.device)]
        ladder = 0.9 * dim**-0.15 * 0.62 ** torch.arange(7).to(cloud)
        size = ladder.repeat_interleave(64)[:, None]
        position = starts.repeat(7, 1)
        momentum = torch.randn_like(starts[:, :dim]).repeat(7, 1)
        _, _, ratio = kernel._segment(position, kernel.surrogate._log_density(position), momentum, size * (0.6 + 0.8 * torch.rand_like(size)), torch.ones_like(size), 6)
        loss = ratio.abs().nan_to_num(10.0).neg().exp().view(7, 64).mean(1)
        good = (loss > P("IA", 0.85)).nonzero()
        kernel.step_size.copy_(ladder[good[0, 0] if len(good) else -1])
        most = int(P("LM", 60))
        momentum = torch.randn_like(starts[:, :dim])
        first = starts.repeat(2, 1)
        position, size = first, kernel.step_size
        momentum = torch.cat([momentum, -momentum]) + size / 2 * kernel._force(first)
        def standard(x):
            x = x[:, :dim].argsort(0).argsort(0).double() if P("RK", 0) else x[:, :dim]
            x = x - x.mean(0)
            return x / x.norm(dim=0)
        z = standard(first)
        for steps in range(1, most + 1):
            position, momentum, _ = kernel._leapfrog(position, momentum, size, size)
            memory = (standard(position) * z).sum(0).max().item()
            if not memory > P("MEM", 0.2):
                break
        kernel.num_steps, kernel.num_segments = steps, max(1, min(int(P("KM", 3)), most // steps))

    def refit(self, kernel, population):
        super().refit(kernel, population)
        if not self.visited.total:
            self.evaluated.total = 0
            self.evaluated.append(population)
        self.visited.total = 0
        self.visited.append(population)
        self._fit(kernel, population, len(population.position))
        self._set_shares(kernel, 0.05, 0.05, 0.05)

    def finish(self, kernel, state):
        n, a, j = self.stats.tolist()
        if not kernel.num_steps:
            return
        useless = n[0] >= 10 and j[0] / n[0] > j[3] / max(n[3], 1)
        miss = 1 - a[3] / max(n[3], 1)
        if self.evaluated.total > 1.03 * self.last_fit:
            reach = kernel.reach.clone()
            self._retune(kernel, state, self.evaluated.total, 1e9)
            kernel.reach.copy_(reach)
        guard = min(1.0, 0.1 + 4 * miss)
        self._set_shares(kernel, 0.95 if useless else P("FW", 0.04) * guard, P("FS", 0.06) * guard, P("FH", 0.15) * guard)

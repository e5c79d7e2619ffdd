"""Sampling the weights of a module."""

import numpy as np
import pandas as pd
import pytest
import torch
from kernels import zoo
from torch import nn
from torch.distributions import HalfNormal, Normal
from torch.testing import assert_close

import torchmc as mc

X = torch.tensor([[-2, 1], [0, 1], [1, 0], [3, 2]])
Y = torch.tensor([[-1.0], [0.5], [1.0], [2.0]])


def gaussian(mean, noise=1.0):
    return Normal(mean, noise).log_prob(Y)


def weights_of(module, count=3):
    return {k: torch.randn(count, *w.shape, dtype=w.dtype) for k, w in module.named_parameters()}


def test_a_linear_layer_has_the_conjugate_posterior_and_is_left_alone():
    layer = nn.Linear(2, 1).double()
    before = layer.weight.clone()
    target = mc.ModuleTarget(layer, X, gaussian, prior=Normal(0.0, 2.0))
    design = torch.cat([X, torch.ones(4, 1)], 1).double()
    gain = design @ (design.T @ design + torch.eye(3) / 4).inverse() @ design.T
    predicted = target.predict(zoo.run(target, mc.HMC()).samples, X)
    assert predicted.shape == (64, 100, 4, 1)
    errors = zoo.moments(predicted, gain @ Y.double(), gain.diag()[:, None])
    zoo.assert_means(errors, 0.0, most_error=0.04)
    assert torch.equal(layer.weight, before) and layer.training and layer.weight.grad is None


def test_frozen_weights_stay_dropout_is_off_and_further_parameters_are_passed():
    net = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.5), nn.BatchNorm1d(3), nn.Linear(3, 1))
    net[:3].requires_grad_(False)
    target = mc.ModuleTarget(net, X, gaussian, prior={"noise": HalfNormal(1.0)})
    assert list(target.prior) == ["3.weight", "3.bias", "noise"]
    values = {k: w[None] for k, w in net.named_parameters()} | {"noise": torch.tensor([0.3])}
    values = {name: values[name] for name in target.prior}
    assert_close(target(values), gaussian(net.eval()(X.float()), 0.3).sum()[None])


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.tolist, np.asarray, pd.DataFrame])
def test_integers_are_measurements_or_indices_as_the_module_needs(form):
    layer, table = nn.Linear(2, 1), nn.Sequential(nn.Embedding(4, 1), nn.Flatten(), nn.Linear(2, 1))
    for module, clean in (layer, X.float()), (table, X.abs()):
        given = clean.long().numpy() if form is pd.DataFrame else clean.long()
        target, values = mc.ModuleTarget(module, form(given), gaussian), weights_of(module)
        first = torch.func.functional_call(module, {k: v[0] for k, v in values.items()}, clean)
        assert_close(target(values)[0], gaussian(first).sum())
        assert_close(target.predict(values, form(given))[0], first)


def test_a_recurrent_module_runs_chain_by_chain():
    lstm = nn.LSTM(2, 1)
    target = mc.ModuleTarget(lstm, X, lambda output: gaussian(output[0]), vectorized=False)
    assert zoo.run(target, mc.MALA(), num_chains=2, num_warmup=50, num_samples=20).accepted.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"module": torch.tanh}, "not a torch.nn.Module"),
        ({"module": nn.Tanh()}, "no parameter"),
        ({"inputs": X / 0}, "NaN or infinity"),
        ({"prior": {"0.weight": Normal(0.0, 1.0)}}, "the weights are"),
        ({"prior": Normal(torch.zeros(5), 1.0)}, "does not broadcast"),
        ({"log_likelihood": lambda mean: Normal(mean, 1.0)}, "returned a Normal"),
        ({"log_likelihood": lambda mean: Normal(mean, 1.0).log_prob(Y[:, 0])}, "same shape"),
    ],
)
def test_mistakes_are_named(change, message):
    arguments = {"module": nn.Linear(2, 1), "inputs": X, "log_likelihood": gaussian} | change
    with pytest.raises((TypeError, ValueError), match=message):
        zoo.run(mc.ModuleTarget(**arguments), mc.HMC())

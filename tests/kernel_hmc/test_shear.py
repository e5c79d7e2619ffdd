"""Straightening curved ridges."""

import pytest
import torch

import torchmc as mc
from torchmc._learn.shear import Shear
from torchmc._stateful import restore, save


def fitted(cloud, log_density):
    shear = Shear(cloud)
    shear.fit(cloud, torch.func.grad(lambda x: log_density(x).sum()))
    return shear


def two_bananas():
    """Two bananas side by side, rotated, badly scaled and off centre."""
    banana = mc.toys.Banana(3, twist=0.1)
    mixing = torch.linalg.qr(torch.randn(6, 6).double()).Q * torch.logspace(-2, 2, 6)
    cloud = torch.cat([banana.sample(1000), banana.sample(1000)], 1) @ mixing + 5
    return cloud, lambda x: banana(((x - 5) @ mixing.inverse()).unflatten(1, (2, 3))).sum(1)


def hinge():
    """A ridge of unit width with two straight arms, and a knee that is off centre."""

    def floor(length):
        return 4 * ((length - 2.5).square() + 9).sqrt()

    length, offset = torch.randn(2, 1000).double()
    cloud = torch.stack([5 * length, floor(5 * length) + offset], 1)
    return cloud, lambda x: -((x[:, 0] / 5).square() + (x[:, 1] - floor(x[:, 0])).square()) / 2


@pytest.mark.parametrize(("ridge", "num_arcs"), [(two_bananas, 2), (hinge, 1)])
def test_the_map_inverts_and_keeps_volume(ridge, num_arcs):
    cloud, log_density = ridge()
    shear = fitted(cloud, log_density)
    assert len(shear.across) >= num_arcs
    torch.testing.assert_close(shear.bend(shear.straighten(cloud)), cloud, rtol=1e-7, atol=1e-7)
    jacobians = torch.vmap(torch.func.jacrev(lambda y: shear.bend(y[None])[0]))(cloud[:20])
    torch.testing.assert_close(jacobians.det(), torch.ones(20).double())


@pytest.mark.parametrize("ridge", [two_bananas, hinge])
def test_the_gradient_follows_the_chain_rule(ridge):
    cloud, log_density = ridge()
    shear = fitted(cloud, log_density)
    expected = torch.func.grad(lambda y: log_density(shear.bend(y)).sum())(cloud)
    real = torch.func.grad(lambda x: log_density(x).sum())
    torch.testing.assert_close(shear.gradient(real, cloud), expected, rtol=1e-6, atol=1e-6)


def test_a_banana_becomes_as_thin_as_its_ridge():
    banana = mc.toys.Banana(8, twist=0.1)
    cloud = banana.sample(1000)
    straight = fitted(cloud, banana).straighten(cloud)
    # The volume is 10 when straight, and 14 times that when bent.
    assert straight.T.cov().det().sqrt() < 15


def test_a_ridge_with_straight_arms_becomes_as_thin():
    cloud, log_density = hinge()
    straight = fitted(cloud, log_density).straighten(cloud)
    # The volume is 5 when straight, and about three times that under the best parabola.
    assert straight.T.cov().det().sqrt() < 7.5


def test_a_map_saved_without_easing_is_made_of_parabolas():
    banana = mc.toys.Banana(4, twist=0.1)
    cloud = banana.sample(500)
    saved, shear = save(fitted(cloud, banana)), Shear(cloud)
    del saved["easing"]
    restore(shear, saved)
    squares = (cloud @ saved["along"] + saved["offsets"]).square()
    assert squares.shape[1] == 1
    torch.testing.assert_close(shear.bend(cloud), cloud + squares @ saved["across"])


def test_a_gaussian_is_left_alone():
    gaussian = mc.toys.Gaussian(8)
    assert len(fitted(gaussian.sample(200), gaussian).across) == 0


def test_a_good_map_survives_a_search_that_misses(monkeypatch):
    banana = mc.toys.Banana(4, twist=0.1)
    shear = fitted(banana.sample(500), banana)
    monkeypatch.setattr("torchmc._learn.shear._find_arc", lambda *_: None)
    shear.fit(banana.sample(500), torch.func.grad(lambda x: banana(x).sum()))
    assert len(shear.across) == 1

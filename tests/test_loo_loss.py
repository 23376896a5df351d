"""A hand-written loop on ``loo_loss`` ends where ``bandwidth="loo"`` does."""

import pytest
import torch
from scipy import special, stats

import torchdensity as td


def descend(model, batch=None, steps=70):
    optimiser = torch.optim.Adam(model.parameters(), 0.15, betas=(0.7, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        model.loo_loss(batch and torch.randint(len(model.data_), (batch,))).backward()
        optimiser.step()
        schedule.step()
    return model.bandwidth_.detach()


def beside(x, column):
    return torch.cat([x, column], 1)


CASES = {
    "clean": (lambda x: x, {}),
    "rounded": (lambda x: (x * 2).round(), {}),
    "coarsely rounded": (lambda x: (x * 0.7).round(), {}),
    "one rounded column": (lambda x: beside(x[:, :1].round(), x[:, 1:]), {}),
    "repeated": (lambda x: x[:150].repeat(3, 1), {}),
    "rounded and repeated": (lambda x: (x[:100] * 6).round().repeat(4, 1), {}),
    "an atom": (torch.relu, {}),
    "a stray": (lambda x: torch.cat([x, x[:1] + 60]), {}),
    "a matrix": (lambda x: x @ torch.tensor([[1, 0.8], [0, 0.6]]), {"bandwidth_type": "full"}),
    "one width": (lambda x: x, {"bandwidth_type": "scalar"}),
    "a compact kernel": (lambda x: x, {"kernel": "epanechnikov"}),
    "a period": (lambda x: x % 5, {"period": 5.0}),
    "a warp": (torch.exp, {"warp": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_least_at_the_loo_bandwidth(case):
    change, settings = CASES[case]
    x = change(torch.randn(400, 2))
    expected = td.KernelDensity("loo", **settings).fit(x).bandwidth_
    model = td.KernelDensity("scott", trainable=True, **settings).fit(x)
    torch.testing.assert_close(descend(model), expected, rtol=0.05, atol=0)


def test_its_value_on_clean_data():
    x = torch.randn(50, 2, dtype=torch.float64)
    terms = stats.norm.logpdf(x[:, None] - x, 0, 0.6).sum(2)
    each = -special.logsumexp(terms, 1, b=(1 - torch.eye(50, dtype=x.dtype).numpy()) / 49)
    model = td.KernelDensity(0.6).fit(x)
    assert model.loo_loss().item() == pytest.approx(each.mean())
    assert model.loo_loss([3, -1]).item() == pytest.approx(each[[3, -1]].mean())


def test_minibatches_with_weights_and_a_constant_column():
    x = beside((torch.randn(1000, 1) * 5).round(), torch.ones(1000, 1))
    weights = torch.rand(1000) * (torch.rand(1000) < 0.8)
    with pytest.warns(UserWarning):
        expected = td.KernelDensity("loo").fit(x, sample_weight=weights).bandwidth_
        model = td.KernelDensity("scott", trainable=True).fit(x, sample_weight=weights)
    assert descend(model, batch=256)[0].item() == pytest.approx(expected[0].item(), rel=0.1)


def test_on_the_sphere():
    places = (torch.randn(400, 2) * 6).round()
    expected = td.SphericalKernelDensity("loo", degrees=True).fit(places).bandwidth_
    model = td.SphericalKernelDensity(0.1, degrees=True, trainable=True).fit(places)
    torch.testing.assert_close(descend(model), expected, rtol=0.05, atol=0)


def test_it_follows_a_bank():
    old, new = torch.randn(2, 100, 2)
    bank = td.KernelDensity(0.5, trainable=True, max_rows=100).fit(old)
    bank.loo_loss()
    bank.partial_fit(new * 2)
    assert bank.loo_loss().item() == pytest.approx(-bank.loo_log_prob().mean().item(), abs=0.05)
    assert bank.loo_loss().item() == td.KernelDensity(0.5).fit(new * 2).loo_loss().item()


def test_bad_uses():
    x = torch.randn(60, 1)
    with pytest.raises(ValueError, match="trainable=True"):
        td.KernelDensity().fit(x).loo_loss()
    for rows, message in (([], "empty"), ([60], "outside")):
        with pytest.raises(ValueError, match=message):
            td.KernelDensity(0.5).fit(x).loo_loss(rows)

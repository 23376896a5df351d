"""The information estimates as losses: gradients, masks, transforms and training."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_in import stand_in
from torch import nn

from torchdensity.functional import entropy, kl_divergence, mutual_information

ESTIMATES = {
    "entropy": lambda x, y, h=None, **each: entropy(torch.cat([x, y], -1), h, **each),
    "divergence": lambda x, y, h=None, **each: kl_divergence(
        x, y, h, **{f"{side}_{name}": value for name, value in each.items() for side in "pq"}
    ),
    "information": mutual_information,
}
COLUMNS = {
    "normal": lambda v: v,
    "skewed": lambda v: (2 * v).exp(),
    "rounded": lambda v: v.round(decimals=1),
    "relu": torch.relu,
    "labels": lambda v: v.sign(),
    "constant": lambda v: v * 0 + 0.3,
    "copied": lambda v: v[torch.arange(len(v)) // 2],
}


@pytest.fixture(params=ESTIMATES)
def estimate(request):
    return ESTIMATES[request.param]


def pair(*shape, dtype=torch.float64):
    x = torch.randn(*shape, dtype=dtype)
    return x, (x.square() + 0.3 * torch.randn_like(x)).exp()


def with_gradient(function, x, *others, **options):
    x = x.clone().requires_grad_()
    value = function(x, *others, **options)
    return value.detach(), torch.autograd.grad(value.sum(), x)[0]


@pytest.mark.parametrize("dim", [1, 2])
def test_gradients_are_those_of_the_value(estimate, dim):
    inputs = [v.requires_grad_() for v in (*pair(80, dim), torch.rand(80).double() + 0.5)]
    assert torch.autograd.gradcheck(estimate, inputs[:2], fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(estimate, inputs[:2], fast_mode=True)
    assert torch.autograd.gradcheck(
        lambda x, y, w: estimate(x, y, weights=w), inputs, fast_mode=True
    )


def test_gradients_given_labels():
    x = torch.randn(200, 2, dtype=torch.float64, requires_grad=True)
    for labels in (x[:, :1] + torch.randn(200, 1) > 0, x.prod(1, keepdim=True) > 0):
        assert torch.autograd.gradcheck(mutual_information, (x, labels), fast_mode=True)


@pytest.mark.parametrize("alive", [0, 1, 3, 30])
def test_a_nearly_dead_unit_has_gradients_of_order_one(estimate, alive):
    x, y = torch.randn(2, 128, 16).relu()
    x[:, 0] = 0
    x[:alive, 0] = 1e-6 * (1 + torch.rand(alive))
    value, gradient = with_gradient(estimate, x, y)
    assert value.isfinite() and gradient.abs().max() < 10


@settings(max_examples=25)
@given(
    kinds=st.tuples(st.sampled_from(list(COLUMNS)), st.sampled_from(list(COLUMNS))),
    rows=st.sampled_from([2, 3, 7, 40, 150]),
    dim=st.sampled_from([1, 2, 9]),
    bandwidth=st.sampled_from([None, None, 0.5]),
    seed=st.integers(0, 99),
)
def test_padding_changes_nothing(estimate, kinds, rows, dim, bandwidth, seed):
    torch.manual_seed(seed)
    base = torch.randn(rows, dim, dtype=torch.float64)
    x, y = (COLUMNS[kind](base + torch.randn_like(base)) for kind in kinds)
    mask = torch.randperm(rows + 9) < rows
    padded = torch.full((2, rows + 9, dim), math.nan, dtype=torch.float64)
    padded[0, mask], padded[1, mask] = x, y
    value, gradient = with_gradient(estimate, x, y, bandwidth)
    masked, spread = with_gradient(estimate, *padded, bandwidth, mask=mask)
    assert value.isfinite() and gradient.isfinite().all()
    torch.testing.assert_close(masked, value, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(spread[mask], gradient, atol=1e-4, rtol=1e-3)
    assert (spread[~mask] == 0).all()


def test_samples_of_a_batch_do_not_meet(estimate):
    """Under vmap no work is skipped, as on an accelerator."""
    base = torch.randn(120, 2, dtype=torch.float64)
    x = torch.stack([change(base + torch.randn_like(base)) for change in COLUMNS.values()])
    y = x.roll(1, 0).clone()
    y[-1] = x[-1] + 1
    alone = [with_gradient(estimate, a, b) for a, b in zip(x, y, strict=True)]
    expected = tuple(torch.stack(part) for part in zip(*alone, strict=True))
    torch.testing.assert_close(with_gradient(estimate, x, y), expected, atol=1e-5, rtol=1e-4)
    mapped = torch.vmap(torch.func.grad_and_value(estimate))(x, y)
    torch.testing.assert_close(mapped[::-1], expected, atol=1e-5, rtol=1e-4)


def test_a_sample_with_too_few_real_rows_is_nan_alone(estimate):
    x, y = pair(3, 30, 2)
    value = estimate(x, y, mask=torch.arange(30) < torch.tensor([[0], [1], [30]]))
    assert value.isnan().tolist() == [True, True, False]
    assert estimate(x[:0], y[:0]).shape == (0,)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("bandwidth", [None, 0.5])
def test_a_bad_number_spoils_its_own_sample_and_gradient(estimate, bad, bandwidth):
    x, y = pair(2, 50, 2, dtype=torch.float32)
    x[0, 7, 1] = bad
    value, gradient = with_gradient(estimate, x, y, bandwidth)
    assert (
        value.isfinite().tolist() == gradient.isfinite().flatten(1).all(1).tolist() == [False, True]
    )


def test_one_graph(estimate):
    x, y = pair(60, 2)
    compiled = torch.compile(estimate, fullgraph=True, backend="aot_eager")
    for options in ({}, {"mask": torch.rand(3, 60) < 0.8}):
        expected = with_gradient(estimate, x, y, **options)
        torch.testing.assert_close(with_gradient(compiled, x, y, **options), expected)


def test_torchs_generator_is_left_alone(estimate):
    x, y = pair(77, 3)
    state = torch.get_rng_state()
    with torch.inference_mode():
        first = estimate(x, y)
    assert torch.equal(torch.get_rng_state(), state)
    assert with_gradient(estimate, x, y)[0].item() == pytest.approx(first.item())


def train(network, loss_of, steps, dtype, rate=0.03):
    """Under autocast, from a loss scale so high that the first steps overflow."""
    optimiser = torch.optim.Adam(network.parameters(), rate, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    scaler, norms = torch.amp.GradScaler("cpu", init_scale=2.0**20), []
    optimiser.step()
    for _ in range(steps):
        optimiser.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = loss_of()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        schedule.step()
        norms.append(nn.utils.get_total_norm([p.grad for p in network.parameters()]))
    norms = torch.stack(norms)
    assert norms.isfinite().sum() > steps - 15
    assert norms[norms.isfinite()].max() < 100 * norms[norms.isfinite()].median()


def small_network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def half(request):
    return request.param


def test_entropy_spreads_a_bounded_output_evenly(half):
    network = nn.Sequential(small_network(2, 2), nn.Sigmoid())
    train(network, lambda: -entropy(network(torch.randn(256, 2))), 150, half)
    slopes = torch.vmap(torch.func.jacrev(network))(torch.randn(4000, 2)).detach()
    # By the change of variables. No law on the unit square has more than the uniform's 0.
    assert math.log(2 * math.pi * math.e) + slopes.det().abs().log().mean() > -0.1


def test_divergence_carries_a_sample_to_a_distant_target(half):
    network, mixing = small_network(2, 2), torch.tensor([[1.0, 0.8], [0.0, 0.6]])
    targets = iter(torch.randn(200, 256, 2) @ mixing + torch.tensor([8.0, -3.0]))
    train(
        network, lambda: kl_divergence(network(torch.randn(256, 2)), next(targets)), 200, half, 0.06
    )
    made = network(torch.randn(20_000, 2)).detach()
    assert made.mean(0).tolist() == pytest.approx([8, -3], abs=0.3)
    torch.testing.assert_close(made.T.cov(), mixing.T @ mixing, atol=0.2, rtol=0)


@pytest.mark.parametrize("labelled", [False, True])
def test_information_finds_the_feature_that_predicts(half, labelled):
    network = small_network(6, 1)

    def loss():
        x = torch.randn(256, 6)
        y = x[:, :1] - x[:, 1:2] + 0.7 * torch.randn(256, 1)
        return -mutual_information(network(x), y > 0 if labelled else y.exp())

    train(network, loss, 100, half)
    x = torch.randn(5000, 6)
    ranks = torch.stack([network(x)[:, 0], x[:, 0] - x[:, 1]]).argsort(1).argsort(1)
    assert ranks.double().corrcoef()[0, 1].abs() > 0.97


def test_information_as_a_penalty_removes_a_nuisance(half):
    network = small_network(2, 1)

    def loss():
        wanted, nuisance = torch.randn(2, 256, 1)
        made = network(torch.cat([wanted + nuisance, nuisance], 1))
        return (made - wanted - nuisance).square().mean() + 30 * mutual_information(made, nuisance)

    train(network, loss, 120, half)
    wanted, nuisance = torch.randn(2, 5000, 1)
    made = network(torch.cat([wanted + nuisance, nuisance], 1))
    with_wanted, with_nuisance = torch.cat([made, wanted, nuisance], 1).T.corrcoef()[0, 1:]
    assert with_wanted > 0.97 and with_nuisance.abs() < 0.15


@pytest.mark.parametrize("bandwidth", [None, 0.5])
def test_nothing_is_read_from_a_device(estimate, bandwidth):
    """But by the torch back end's pair loops, which stand in for Triton's here."""
    with stand_in("xpu") as mode:
        x, y = (v.to(mode.device) for v in pair(60, 2, dtype=torch.float32))
        mask = (torch.arange(60) < 50).to(mode.device)
        with mode.counting() as costs:
            with_gradient(estimate, x, y, bandwidth, mask=mask)
    assert costs.launches and [stall for stall in costs.stalls if "_engine" not in stall] == []

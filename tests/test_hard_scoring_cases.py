"""Small inputs that break other density tools, with answers from closed forms."""

import math

import pytest
import torch
from brute_force import assert_meets_contract

import torchdensity as td
from torchdensity.functional import kde_log_prob


def scores(data, query, weights=None, **options):
    kde = td.KernelDensity(**options).fit(torch.as_tensor(data), sample_weight=weights)
    return kde(torch.as_tensor(query))


def near(value, tolerance=1e-4):
    return pytest.approx(value, abs=tolerance, rel=1e-6)


def test_far_from_the_origin(backend):
    data = torch.tensor([0.0, 1.0, 3.0]) + 1e6
    assert scores(data, 1e6 + 2, bandwidth=1).item() == near(-1.718635)
    both = scores(torch.cat([data, -data]), [1e6 + 2, -1e6 - 2], bandwidth=1)
    assert both.tolist() == near([-1.718635 - math.log(2)] * 2)


def test_far_tail(backend):
    query, data = torch.tensor([[40.0]], requires_grad=True), torch.zeros(1, 1, requires_grad=True)
    value = kde_log_prob(query, data, 1.0)
    value.backward()
    assert value.item() == near(-800.918939)
    assert (query.grad.item(), data.grad.item()) == pytest.approx((-40, 40), rel=1e-3)


def test_high_dimensions(backend):
    point = torch.randn(1, 512)
    assert scores(point, point, bandwidth=0.1).item() == near(708.427039)
    data, query = torch.randn(300, 32), torch.randn(50, 32)
    assert_meets_contract(scores(data, query, bandwidth=0.5), query, data, 0.5)


def test_normaliser(backend):
    assert scores(torch.ones(1, 3), torch.ones(3), bandwidth=0.5).item() == near(-0.677374)


def test_empty_support(backend):
    query = torch.tensor([[0.5], [5.0]], requires_grad=True)
    data, width = torch.zeros(1, 1, requires_grad=True), torch.ones((), requires_grad=True)
    value = kde_log_prob(query, data, width, "epanechnikov")
    value[0].backward()
    assert value.tolist() == near([math.log(0.5625), -math.inf])
    assert query.grad.flatten().tolist() == near([-4 / 3, 0])
    assert (data.grad.item(), width.grad.item()) == near((4 / 3, -1 / 3))


@pytest.mark.parametrize("kernel", ["exponential", "triangular", "logistic", "tricube", "cosine"])
def test_zero_distance(backend, kernel):
    data = torch.tensor([[0.0, 0.0], [0.3, 0.1]], requires_grad=True)
    width = torch.ones(2, requires_grad=True)
    kde_log_prob(data, data, width, kernel).sum().backward()
    assert data.grad.isfinite().all() and width.grad.isfinite().all()


def test_zero_weight(backend):
    options = {"weights": [1, 3, 0], "bandwidth": 1}
    assert scores([0.0, 1.0, 50.0], [50.0, 0.0], **options).tolist() == near(
        [-1201.706621, -1.268641]
    )
    kde = td.KernelDensity(1).fit(torch.tensor([0.0, 1.0, 50.0]), sample_weight=[1, 3, 0])
    assert kde.sample(2000).max() < 10
    assert kde.loo_log_prob().tolist() == near([-1.418939, -1.418939, -1201.706621])


@pytest.mark.parametrize(("side", "step"), [(1.0, 0.5), (98.0, 49.0), (6.0, 3.0)])
def test_the_cube_includes_its_faces(backend, side, step):
    value = scores(
        [[7.0, 7.0]], [[7 + step, 7 - step], [7 + step * 1.001, 7]], bandwidth=side, kernel="parzen"
    )
    assert value.tolist() == near([-2 * math.log(side), -math.inf])


@pytest.mark.parametrize(
    "weights", [[1, 1], [1, -1, 1], [0, 0, 0], [1, math.nan, 1], [1, math.inf, 1]]
)
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        td.KernelDensity(1).fit([0, 1, 2], sample_weight=weights)
    if all(map(math.isfinite, weights)):
        with pytest.raises(ValueError, match="weights"):
            kde_log_prob([[0]], [[0], [1], [2]], 1, weights=weights)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_bad_data_names_the_first_row(bad):
    data = [[0, 0], [1, 1], [1, bad], [bad, 0]]
    with pytest.raises(ValueError, match="row 2"):
        td.KernelDensity(1).fit(data)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("spoiled", ["data", "weights", "scales", "bandwidth"])
def test_an_overflow_reaches_the_loss_and_the_gradients_of_its_own_set(backend, bad, spoiled):
    shapes = {"data": (2, 5, 3), "weights": (2, 5), "scales": (2, 5), "bandwidth": (2, 3)}
    inputs = {name: torch.rand(shape) + 0.5 for name, shape in shapes.items()}
    inputs[spoiled][0, 1] = bad
    query = torch.rand(2, 4, 3, requires_grad=True)
    data = inputs["data"].requires_grad_()
    value = kde_log_prob(query, bandwidth_type="diagonal", **inputs)
    value.sum().backward()
    for result in (value, query.grad, data.grad):
        assert result[0].isnan().all() and result[1].isfinite().all()


@pytest.mark.parametrize("distance", [1e3, 1e6, 1e9])
def test_a_far_querys_pull_on_the_data_balances_its_own(backend, dtype, distance):
    data = torch.randn(200, 10, dtype=dtype, requires_grad=True)
    query = torch.full((1, 10), distance, dtype=dtype, requires_grad=True)
    kde_log_prob(query, data, 1.0).backward()
    torch.testing.assert_close(data.grad.sum(0), -query.grad[0], rtol=1e-4, atol=0)
    torch.testing.assert_close(query.grad, -query.detach(), rtol=1e-2, atol=0)


def test_a_nan_query_spoils_its_own_row_alone(backend):
    query = torch.tensor([[2.0], [math.nan]], requires_grad=True)
    data = torch.tensor([[0.0], [1.0], [3.0]], requires_grad=True)
    width = torch.ones((), requires_grad=True)
    value = kde_log_prob(query, data, width)
    assert value[0].item() == near(-1.718635)
    assert value[1].isnan()
    value[0].backward()
    assert all(x.grad.isfinite().all() for x in (query, data, width))

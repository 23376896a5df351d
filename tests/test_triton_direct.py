"""The Triton kernels of small sums, on CUDA or interpreted on the stand-in."""

import contextlib
import functools
import math
from types import SimpleNamespace

import pytest
import test_devices
import torch
from brute_force import KERNELS, assert_meets_contract, log_density
from stand_in import stand_in

import torchdensity as td
from torchdensity._model.warp import Warp
from torchdensity.functional import kde_log_prob

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.fixture
def gpu(backend):
    if backend != "triton":
        pytest.skip("for the Triton back end")
    real = contextlib.nullcontext(SimpleNamespace(device=torch.device("cuda", 0)))
    return lambda: real if torch.cuda.is_available() else stand_in("cuda")


def plainly(query, data, bandwidth, weights=None, scales=None, exclude=None):
    dim, ones = data.shape[-1], torch.ones_like(data[..., 0])
    weights, scales = (ones if x is None else x for x in (weights, scales))
    factor = (
        torch.linalg.cholesky(bandwidth) if bandwidth.ndim == 2 else bandwidth.expand(dim).diag()
    )
    steps = (query[..., None, :] - data[..., None, :, :]) @ factor.inverse().T
    weights, scales = weights[..., None, :], scales[..., None, :]
    if exclude is not None:
        weights = weights * (exclude[..., None] != torch.arange(data.shape[-2]))
    terms = -steps.square().sum(-1) / scales**2 / 2 - dim * scales.log() + weights.log()
    volume = factor.diagonal().log().sum() + dim / 2 * math.log(2 * math.pi)
    return terms.logsumexp(-1) - weights.sum(-1).log() - volume


def with_gradients(function, device, dtype, inputs, upstream, **options):
    def moved(x):
        return x.to(device, dtype if x.is_floating_point() else x.dtype, copy=True)

    inputs = [moved(x).requires_grad_() for x in inputs]
    value = function(*inputs, **{name: moved(x) for name, x in options.items()})
    slopes = torch.autograd.grad(value, inputs, moved(upstream))
    return [x.detach().cpu().double() for x in (value, *slopes)]


BANDWIDTHS = {
    "scalar": lambda: torch.tensor(0.7),
    "diagonal": lambda: torch.tensor([0.5, 2.0]),
    "matrix": lambda: torch.tensor([[0.5, 0.25], [0.25, 1.0]]),
}


@pytest.mark.parametrize(
    ("kind", "dtype", "loaded", "count"),
    [
        ("scalar", torch.float32, False, 131),
        ("scalar", torch.float64, True, 5),
        ("diagonal", torch.float64, False, 5),
        ("diagonal", torch.float32, True, 5),
        ("matrix", torch.float32, False, 5),
        ("matrix", torch.float32, True, 5),
    ],
)
def test_values_and_gradients(gpu, kind, dtype, loaded, count):
    batch = (2,) * loaded
    inputs = torch.randn(*batch, 2, count).mT + 1e3, torch.randn(*batch, 19, 2) + 1e3
    inputs, upstream, options = (*inputs, BANDWIDTHS[kind]()), torch.randn(*batch, count), {}
    if loaded:
        options = {"weights": torch.rand(2, 19) * 1e20, "scales": torch.rand(2, 19) + 0.5}
        options["exclude"], options["weights"][:, 3] = torch.randint(19, (2, count)), 0
    expected = with_gradients(
        plainly, torch.get_default_device(), torch.float64, inputs, upstream, **options
    )
    with gpu() as mode, td.record_passes() as passes:
        found = with_gradients(kde_log_prob, mode.device, dtype, inputs, upstream, **options)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    assert len(passes) == 1  # The tiled way takes a second for the data's gradient.


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel(gpu, kernel, dtype):
    inputs = torch.randn(6, 2) / 2, torch.randn(29, 2), torch.tensor([2.5, 2.0])
    inputs, upstream = (*inputs[:2], inputs[2][0]) if len(kernel) % 2 else inputs, torch.randn(6)
    options = {"weights": torch.rand(29), "scales": torch.rand(29) + 0.5}
    score, here = functools.partial(kde_log_prob, kernel=kernel), torch.get_default_device()
    with td.use_backend("torch"):
        _, *slopes = with_gradients(score, here, torch.float64, inputs, upstream, **options)
    with gpu() as mode, td.record_passes() as passes:
        value, *found = with_gradients(score, mode.device, dtype, inputs, upstream, **options)
    expected = log_density(*(x.double() for x in inputs), kernel, **options)[0].cpu()
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    torch.testing.assert_close([value, *found], [expected, *slopes], atol=tolerance, rtol=tolerance)
    assert len(passes) == 1


@pytest.mark.parametrize("offset", [0, 1e5])
@pytest.mark.parametrize("kernel", ["gaussian", "logistic"])
def test_a_fitted_matrix(gpu, kernel, dtype, offset):
    """Clusters that far apart are past the range in which whitened points may be rounded."""
    data, query = (
        torch.randn(n, 2, dtype=dtype) + offset * (torch.arange(n) % 2)[:, None] for n in (20, 9)
    )
    matrix, query[0, 0], query[1, 1] = BANDWIDTHS["matrix"](), math.nan, math.inf
    with gpu() as mode:
        model = td.KernelDensity(matrix, kernel).fit(data.to(mode.device))
        value = model(query.to(mode.device)).to(data.device)
    assert value[0].isnan() and value[1] == -math.inf
    assert_meets_contract(value[2:], query[2:], data, matrix, kernel)


@pytest.mark.parametrize("rule", [{}, {"bandwidth": "scott", "warp": True}])
@pytest.mark.parametrize("bounds", [None, [None, None, (0, None)]])
def test_a_warped_estimate_is_the_same_as_on_the_host(gpu, dtype, bounds, rule):
    rows = torch.randn(240, 3, dtype=dtype)
    rows[:, 1], rows[:, 2] = rows[:, 1] + 4 * rows[:, 0] ** 2, (2 * rows[:, 2]).exp()
    query = rows[:9] + 0.01
    query[0, 2], query[1, 0], query[2, 2], query[3, 2] = math.nan, math.inf, math.inf, 0.0
    with td.use_backend("torch"):
        model = td.KernelDensity(bounds=bounds, **rule).fit(rows)
        expected = model(query).cpu()
    assert model._density().warp is not None
    with gpu() as mode:
        found = model.to(mode.device)(query.to(mode.device)).cpu()
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("power", [2.0**-10, 0.3, 1.0, 1.7])
def test_the_warp_keeps_its_digits_at_every_size(gpu, power):
    from torchdensity._engine.triton.rows import warped

    sizes = torch.logspace(-20, 40, 200, dtype=torch.float64)
    x, one = torch.cat([sizes, -sizes, sizes[:1] * 0])[None, :, None], sizes.new_ones(1)
    warp = Warp(0 * one, 3 * one, power * one, 2 * one, 0 * one)
    with gpu() as mode:
        found = warped(x.to(mode.device), warp.to(mode.device), None, x.dtype)
        z, log_slopes = (values.to(x.device) for values in found)
    torch.testing.assert_close(z, warp.forward(x), rtol=1e-13, atol=0)
    torch.testing.assert_close(log_slopes, warp.log_slope(x)[..., 0], rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", BANDWIDTHS)
def test_ignored_rows_that_are_not_finite_harm_nothing(gpu, kind):
    query, rest = torch.randn(5, 2), (torch.randn(11, 2), BANDWIDTHS[kind]())
    query[3, 0], query[4, 1], upstream = math.nan, -math.inf, torch.tensor([1.0, 2, 3, 0, 0])
    expected = with_gradients(
        plainly, torch.get_default_device(), torch.float64, (query[:3], *rest), upstream[:3]
    )
    with gpu() as mode:
        value, pull, *others = with_gradients(
            kde_log_prob, mode.device, torch.float32, (query, *rest), upstream
        )
    assert value[3].isnan() and value[4] == -math.inf and not pull[3:].any()
    torch.testing.assert_close([value[:3], pull[:3], *others], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("spoiled", "value"),
    [("data", math.inf), ("data", math.nan), ("bandwidth", -1), ("bandwidth", 0), ("weights", -1)],
)
def test_a_spoiled_set_gives_nan_and_spares_the_others(gpu, spoiled, value):
    given = {"data": torch.randn(2, 11, 2), "bandwidth": torch.ones(2, 2)}
    given["weights"] = torch.ones(2, 11)
    given[spoiled][1].view(-1)[-1] = value
    inputs = torch.randn(2, 3, 2), given["data"], given["bandwidth"]

    def score(*inputs, weights):
        return kde_log_prob(*inputs, weights=weights, bandwidth_type="diagonal")

    with gpu() as mode:
        found = with_gradients(
            score, mode.device, torch.float32, inputs, torch.ones(2, 3), weights=given["weights"]
        )
    for result in found:
        assert result[0].isfinite().all() and result[1].isnan().all()


def test_shares_add_up_far_in_the_tails(gpu):
    inputs = torch.tensor([[3e4, 1e4], [-7e5, 3.0]]), torch.randn(30, 2), torch.tensor(0.3)
    with gpu() as mode:
        _, by_query, by_data, _ = with_gradients(
            kde_log_prob, mode.device, torch.float32, inputs, torch.ones(2)
        )
    expected = with_gradients(
        plainly, torch.get_default_device(), torch.float64, inputs, torch.ones(2)
    )
    torch.testing.assert_close(by_query, expected[1], atol=0, rtol=1e-4)
    torch.testing.assert_close(by_data.sum(0), -by_query.sum(0), atol=0, rtol=1e-5)


def test_second_derivatives(gpu):
    def curvature(function, query, data, width):
        query = query.clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(query, data, width).sum(), query, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), query)[0].cpu()

    inputs = torch.randn(3, 2).double(), torch.randn(7, 2).double(), torch.tensor(0.7).double()
    with gpu() as mode:
        found = curvature(kde_log_prob, *(x.to(mode.device) for x in inputs))
    torch.testing.assert_close(found, curvature(plainly, *inputs))


@pytest.mark.filterwarnings("error:Triton failed")
@pytest.mark.parametrize("name", [name for name in test_devices.FUNCTIONS if name != "segment"])
def test_every_function_gives_triton_only_what_it_can_take(gpu, name):
    with td.use_backend(None):
        test_devices.test_a_function_and_its_gradient(name, gpu)

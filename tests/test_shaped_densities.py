"""Densities with warps, shrunk centres, per-kernel shapes and cutting walls: every verb agrees."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import torchdensity as td
from torchdensity._model.parts import Parts

INF = math.inf


def correlated(count, rho=0.9, dim=2):
    mixing = torch.linalg.cholesky(torch.full((dim, dim), rho).fill_diagonal_(1).double())
    return torch.randn(count, dim, dtype=torch.float64) @ mixing.T


def skewed(count=200):
    X = correlated(count, 0.7)
    return torch.stack([X[:, 0].exp(), X[:, 1]], 1)


def folded(count=200):
    X = correlated(count)
    return X * X[:, :1].sign()


CASES = {
    "auto": lambda: td.KernelDensity().fit(skewed()),
    "warped": lambda: td.KernelDensity("scott", warp=True).fit(skewed()),
    "local": lambda: td.KernelDensity(bandwidth_type="local").fit(skewed()),
    "one wall": lambda: td.KernelDensity(bounds=[(0, None), None]).fit(folded()),
    "local, warped, walls": lambda: td.KernelDensity(
        bandwidth_type="local", warp=True, bounds=[(0, None), (0, None)]
    ).fit(skewed().abs()),
    "a rule's matrix, walls": lambda: td.KernelDensity(
        "scott", bandwidth_type="full", adaptive=True, bounds=[(0, None), (0, 9)]
    ).fit(folded().abs()),
    "warped, mirrors": lambda: td.KernelDensity("scott", warp=True, bounds=[(0, None), None]).fit(
        skewed()
    ),
}


@pytest.fixture(scope="module", params=CASES)
def model(request):
    torch.manual_seed(0)
    return CASES[request.param]()


def panels(model, axis, low=-INF, high=INF):
    """Gauss-Legendre nodes and weights, on panels that follow the data and reach far past it."""
    walls = model.bounds_[axis] if model.bounds_ else (None, None)
    low = max(low, -INF if walls[0] is None else walls[0])
    high = min(high, INF if walls[1] is None else walls[1])
    x = model.data_[:, axis].double().numpy()
    tails = x.std() * 1.5 ** np.arange(-4, 14)
    inner = np.concatenate(
        [np.quantile(x, np.linspace(0, 1, 9)), np.linspace(x.min(), x.max(), 14)]
    )
    edges = np.unique(np.concatenate([x.min() - tails, inner, x.max() + tails]).clip(low, high))
    nodes, weights = np.polynomial.legendre.leggauss(6)
    halves = np.diff(edges)[:, None] / 2
    points = edges[:-1, None] + halves * (nodes + 1)
    return torch.from_numpy(points.ravel()), torch.from_numpy((halves * weights).ravel())


def integral(model, low=(-INF, -INF), high=(INF, INF)):
    (x, u), (y, v) = (panels(model, d, low[d], high[d]) for d in range(2))
    return float(u @ model(torch.cartesian_prod(x, y)).exp().reshape(len(x), -1) @ v)


def brute_force(model, query):
    """The fitted kernels one by one, without the walls' normaliser."""
    parts = Parts.from_state(model._parts)
    z, slope = query.double(), 0
    if parts.warp is not None:
        z, slope = parts.warp.forward(z), parts.warp.log_slope(z).sum(1)
    value, count = parts.bandwidth, len(parts.centres)
    covariances = value if value.ndim == 2 else (value * torch.ones(2)).square().diag()
    if parts.scales is not None:
        covariances = covariances * parts.scales.double().square()[:, None, None]
    covariances = covariances if parts.local is None else parts.local.covariances()
    kernels = torch.distributions.MultivariateNormal(parts.centres.double(), covariances)
    weights = torch.ones(count) if parts.weights is None else parts.weights
    logs = (weights.double() / weights.double().sum()).log()
    return (kernels.log_prob(z[:, None]) + logs).logsumexp(1) + slope


@pytest.mark.parametrize("kind", [None, "diagonal", "full", "local"])
def test_scores_equal_brute_force_over_the_fitted_kernels(dtype, kind):
    X = (skewed() * torch.tensor([30.0, 1.0])).to(dtype)
    model = td.KernelDensity(bandwidth_type=kind, warp=True).fit(X)
    query = torch.cat([X[:40] * 1.01, X[:10] * 4, -X[:10]])
    expected, tolerance = brute_force(model, query), 1e-4 if dtype == torch.float32 else 1e-10
    assert model(query).dtype == dtype
    torch.testing.assert_close(model(query).double(), expected, atol=tolerance, rtol=tolerance / 10)


def test_it_integrates_to_one(model):
    assert integral(model) == pytest.approx(1, abs=1e-3)
    assert model.box_probability([-INF, -INF], [INF, INF]).item() == pytest.approx(1, abs=1e-9)


def test_boxes_and_samples_follow_the_density(model):
    low, high = (0.3, -0.5), (1.5, 1.0)
    expected = integral(model, low, high)
    assert model.box_probability(low, high).item() == pytest.approx(expected, abs=1e-4)
    samples = model.sample(40_000, random_state=0)
    inside = ((samples > torch.tensor(low)) & (samples < torch.tensor(high))).all(1)
    assert inside.double().mean().item() == pytest.approx(expected, abs=0.01)
    scores = model(samples)
    assert scores.isfinite().all()
    assert (scores >= model.level(0.8)).double().mean().item() == pytest.approx(0.8, abs=0.012)


@pytest.mark.parametrize("axis", [0, 1])
def test_marginals_and_conditionals_factorise_it(model, axis):
    at, (other, weights) = torch.tensor(0.6).double(), panels(model, 1 - axis)
    line = torch.stack([at.expand_as(other), other][:: 1 - 2 * axis], 1)
    joint, marginal = model(line), model.marginal(axis)
    assert marginal(at).exp().item() == pytest.approx(float(joint.exp() @ weights), rel=1e-3)
    given, bulk = model.conditional([axis], [0.6]), joint > joint.max() - 10
    torch.testing.assert_close(given(other)[bulk], (joint - marginal(at))[bulk], atol=1e-4, rtol=0)
    assert given(given.sample(100)).isfinite().all()


@pytest.mark.parametrize("count", [5, 3000])
def test_the_cdf_of_a_marginal_and_its_inverse(model, count):
    marginal = model.marginal(0)
    expected = model.box_probability([-INF, -INF], [1.2, INF]).item()
    x = torch.cat([torch.tensor([1.2]).double(), marginal.sample(count)])
    shares = marginal.cdf(x)
    assert shares[0].item() == pytest.approx(expected, abs=1e-6)
    torch.testing.assert_close(marginal.cdf(marginal.icdf(shares)), shares, atol=1e-8, rtol=0)
    assert marginal.cdf([-INF, INF]).tolist() == pytest.approx([0, 1], abs=1e-8)
    wall = model.bounds_[0][0] if model.bounds_ else -INF
    assert marginal.icdf([0.0, 1.0]).tolist() == pytest.approx([wall, INF], abs=1e-12)


def test_gradients_and_unusable_rows(model):
    query = model.data_[:3].clone().add(0.05).requires_grad_()
    assert torch.autograd.gradcheck(model, query, atol=1e-4)
    mixed = torch.tensor(
        [[0.5, 0.5], [math.nan, 1], [INF, 1]], dtype=torch.float64
    ).requires_grad_()
    scores = model(mixed)
    scores[0].backward()
    assert scores[1].isnan() and scores[2] == -INF and mixed.grad[0].isfinite().all()
    if model.bounds_:
        assert model([-1e-9, 1.0]) == -INF and model([0.0, 1.0]).isfinite()


def test_a_row_left_out_leaves_a_density(model):
    (x, u), (y, v) = panels(model, 0), panels(model, 1)
    grid = torch.cartesian_prod(x, y)
    without = model(grid, exclude=7).exp().reshape(len(x), -1)
    assert float(u @ without @ v) == pytest.approx(1, abs=1e-3)


def test_it_survives_saving_and_compiling(model, tmp_path):
    query = (model.data_[:20] + 0.1).requires_grad_()
    for original in (model, model.conditional([0], [0.7]), model.marginal([1, 0])):
        td.save(original, tmp_path / "model")
        points = query[:, : original.n_features_in_]
        torch.testing.assert_close(td.load(tmp_path / "model")(points), original(points))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for results in [
        [(v := f(query), *torch.autograd.grad(v.sum(), query)) for f in (compiled, model)]
    ]:
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_small_probability_under_a_matrix(order):
    X = correlated(200, 0.99)
    model = td.KernelDensity("scott", bandwidth_type="full").fit(X[:, order])
    width = model.bandwidth_[order[1], order[1]].sqrt().item()
    expected = stats.norm.sf(4.5, X[:, 1], width).mean()
    for x_from in (-INF, -50.0, 0.0):
        low = torch.tensor([x_from, 4.5]).double()[order]
        assert model.box_probability(low, [INF, INF]).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("rho", [-0.95, 0.3, 0.999])
def test_a_corner_of_one_correlated_kernel(rho):
    model = td.KernelDensity([[1, rho], [rho, 1]]).fit([[0.0, 0.0]])
    orthant = 0.25 + math.asin(rho) / (2 * math.pi)
    assert model.box_probability([0, 0], [INF, INF]).item() == pytest.approx(orthant, rel=1e-7)

    def section(x):
        return stats.norm.pdf(x) * stats.norm.sf(1.5, rho * x, math.sqrt(1 - rho**2))

    far = integrate.quad(section, 2, 12, epsabs=0, epsrel=1e-10)[0]
    assert model.box_probability([2, 1.5], [INF, INF]).item() == pytest.approx(far, rel=1e-5)


def test_an_orthant_in_five_dimensions():
    matrix = torch.full((5, 5), 0.5).fill_diagonal_(1)
    model = td.KernelDensity(matrix).fit(torch.zeros(1, 5).double())
    assert model.box_probability([0] * 5, [INF] * 5).item() == pytest.approx(1 / 6, abs=1e-4)


def test_a_matrix_trains_between_walls():
    X = folded(60).abs()
    model = td.KernelDensity("scott", bandwidth_type="full", trainable=True, bounds=[(0, None)] * 2)
    model.fit(X)

    def loss(stretch):
        arguments = (X[:5], torch.arange(5))
        return torch.func.functional_call(model, {"log_stretch": stretch}, arguments)

    assert torch.autograd.gradcheck(loss, torch.full((2, 2), 0.2).double().requires_grad_())
    with torch.no_grad():
        model.log_stretch += 0.3
        assert integral(model) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("rho", [0.0, 0.8, -0.3])
def test_samples_of_kernels_that_lie_mostly_beyond_their_walls(rho):
    matrix = torch.full((4, 4), rho).fill_diagonal_(1).double()
    bounds = [None, (0, 0.5), (0, 0.2), (0, None)]
    model = td.KernelDensity(matrix, bounds=bounds).fit(
        [[0.0, 0.1, 0.1, 0.1], [1.0, 0.4, 0.1, 2.0]]
    )
    samples, corner = model.sample(20_000, random_state=0), torch.tensor([0.5, 0.3, 0.1, 1.5])
    free = td.KernelDensity(matrix).fit(model.data_).sample(1_500_000, random_state=1)
    free = free[((free[:, 1:] > 0) & (free[:, 1:] < torch.tensor([0.5, 0.2, INF]))).all(1)]
    shares = [(points < corner).double().mean(0) for points in (samples, free)]
    torch.testing.assert_close(*shares, atol=0.02, rtol=0)

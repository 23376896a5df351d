"""What a GPU would pay for: launches, and reads that stall the host. And a Triton that fails."""

import warnings
from importlib.util import find_spec

import pytest
import torch
from stand_in import stand_in

import torchdensity as td
from torchdensity import functional as F
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._selection import learning
from torchdensity.cli.self_test import CHECKS
from torchdensity.modes import climbing
from torchdensity.modes.landscape import Landscape

needs_triton = pytest.mark.skipif(
    not find_spec("triton") or torch.cuda.is_available(),
    reason="needs Triton, and no real device",
)


@pytest.fixture
def gpu_stand_in(backend):
    """For calls that depend on the kernels' results, which the interpreter gives."""
    if backend != "triton" or torch.cuda.is_available():
        pytest.skip("for Triton's interpreter")
    with td.use_backend(None):
        yield lambda: stand_in("cuda")


def costs_of(mode, call):
    call()
    with mode.counting() as costs:
        call()
    return costs


def scoring(X, **settings):
    model = td.KernelDensity("scott", **settings).fit(X, sample_weight=X[:, 0].exp())
    return lambda: model.log_prob(X[:256])


def scoring_by_default(X, **settings):
    """Of skewed, curved data, to which "auto" gives a warp and local covariances."""
    rows = torch.randn(600, 4)
    rows[:, 1], rows[:, 2] = rows[:, 1] + 3 * rows[:, 0] ** 2, rows[:, 2].exp()
    model = td.KernelDensity(**settings).fit(rows).to(X.device)
    parts = model._density().parts
    assert parts.warp is not None and (parts.local is not None or settings)
    return lambda: model.log_prob(X[:256])


def training(X, **settings):
    model = td.KernelDensity("scott", trainable=True, **settings).fit(X)
    rows = X.new_ones(256).long()

    def step():
        model.zero_grad()
        model(X[:256], exclude=rows).mean().backward()

    return step


def both_ways(X, loss, bandwidth):
    inputs = [x.clone().requires_grad_() for x in (X[:256], X, bandwidth)]
    return lambda: torch.autograd.grad(loss(*inputs).mean(), inputs)


BUDGETS = {
    "log_prob": (scoring, 5),
    "log_prob with bounds": (lambda X: scoring(X, bounds=[(-9, 9), None, None, None]), 20),
    "log_prob with a matrix": (lambda X: scoring(X, bandwidth_type="full"), 5),
    "log_prob with a matrix in float64": (lambda X: scoring(X.double(), bandwidth_type="full"), 5),
    "log_prob by default": (scoring_by_default, 5),
    "log_prob with a warp and a matrix": (
        lambda X: scoring_by_default(X, bandwidth="scott", bandwidth_type="full", warp=True),
        5,
    ),
    "log_prob with a compact kernel": (lambda X: scoring(X, kernel="biweight"), 5),
    "a training step": (training, 25),
    "a training step with a compact kernel": (lambda X: training(X, kernel="biweight"), 25),
    "a training step with a matrix": (lambda X: training(X, bandwidth_type="full"), 65),
    "kde_log_prob": (lambda X: both_ways(X, F.kde_log_prob, X.std(0)), 25),
    "kde_log_prob with a matrix": (lambda X: both_ways(X, F.kde_log_prob, X.T @ X / 999), 80),
    "kl_divergence": (
        lambda X: both_ways(X, lambda p, q, h: F.kl_divergence(p, q, bandwidth=h), X.std()),
        70,
    ),
}


@needs_triton
@pytest.mark.parametrize("name", BUDGETS)
def test_a_call_is_within_its_budget(name):
    prepare, launches = BUDGETS[name]
    # The kernels need not run: with no stall, nothing can depend on their results.
    with stand_in("cuda", lambda *_: None) as mode:
        costs = costs_of(mode, prepare(torch.randn(2000, 4, device=mode.device)))
    assert any("kernel" in launch for launch in costs.launches)
    assert len(costs.launches) <= launches, costs.launches
    assert not costs.stalls


@needs_triton
def test_the_default_divergence_does_not_stall():
    with stand_in("cuda") as mode, td.use_backend("torch"):
        X = torch.randn(600, 4, device=mode.device)
        p, q = (x.clone().requires_grad_() for x in (X[:256], X[256:]))
        costs = costs_of(mode, lambda: torch.autograd.grad(F.kl_divergence(p, q), (p, q)))
    assert len(costs.launches) <= 2100 and not costs.stalls


@needs_triton
def test_a_cold_lattice_is_within_its_budget():
    with stand_in("cuda", lambda *_: None) as mode:
        X, query = torch.randn(2, 200_000, 2, device=mode.device)
        model = td.KernelDensity(0.1).fit(X)
        with mode.counting() as costs, td.record_passes() as passes:
            model(query)
    assert passes[0].method == "grid" and len(costs.launches) <= 80 and len(costs.stalls) <= 4


@pytest.mark.parametrize("rounded", [False, True])
def test_a_step_of_loo_is_within_its_budget(gpu_stand_in, monkeypatch, rounded):
    evaluate, steps = learning._Objective.__call__, []

    def counted(*arguments):
        with mode.counting() as costs:
            steps.append(costs)
            return evaluate(*arguments)

    monkeypatch.setattr(learning._Objective, "__call__", counted)
    X = (torch.randn(40, 2) * 30).round() if rounded else torch.randn(40, 2)
    with gpu_stand_in() as mode:
        td.KernelDensity("loo").fit(X.to(mode.device))
    assert len(steps) > 2
    assert all(len(step.launches) <= 30 and len(step.stalls) == 1 for step in steps), steps


def test_the_loo_loss_does_not_stall(gpu_stand_in):
    with gpu_stand_in() as mode:
        model = td.KernelDensity("scott", trainable=True).fit(torch.randn(40, 2).to(mode.device))
        assert not costs_of(mode, lambda: model.loo_loss().backward()).stalls


@pytest.mark.parametrize("stage", ["climb", "polish"])
def test_steps_of_mean_shift_are_within_their_budget(gpu_stand_in, monkeypatch, stage):
    """A ridge keeps the points moving. What comes before the first step cancels."""

    def cost_of(steps):
        monkeypatch.setattr(climbing, "POLISH_STEPS", steps)
        limit = (steps,) * (stage == "climb")
        return costs_of(mode, lambda: getattr(climbing, stage)(landscape, seeds, *limit))

    with gpu_stand_in() as mode:
        X = torch.linspace(0, 1, 60, dtype=torch.float64, device=mode.device)[:, None] ** 0.7 * 20
        landscape, seeds = Landscape(X, Bandwidth.of(X.new_ones(())), GAUSSIAN), X[5:9]
        few, more = cost_of(8), cost_of(24)
    assert sum("sum_kernel" in launch for launch in more.launches) >= 24
    assert len(more.launches) - len(few.launches) <= 10 * 16
    assert len(more.stalls) - len(few.stalls) == 2


def test_adding_to_a_histogram_is_within_its_budget():
    with stand_in() as mode:
        X = torch.randn(2000, 2, device=mode.device)
        model = td.HistogramDensity(8, [(-6, 6)] * 2).fit(X)
        costs = costs_of(mode, lambda: model.partial_fit(X))
    assert len(costs.launches) <= 15 and len(costs.stalls) <= 1


@pytest.mark.parametrize(("dim", "count", "stalls"), [(2, 500, 0), (8, 6000, 1)])
def test_scoring_without_triton_is_within_its_budget(dim, count, stalls):
    X = torch.randn(count, dim)
    with stand_in() as mode:
        model, query = td.KernelDensity(0.5).fit(X.to(mode.device)), X.to(mode.device)
        costs = costs_of(mode, lambda: model.log_prob(query))
    assert len(costs.launches) <= 150 and len(costs.stalls) == stalls


def test_a_large_job_without_triton_is_within_its_budget():
    with stand_in() as mode:
        X, query = torch.randn(2, 25_000, 4, device=mode.device)
        model = td.KernelDensity(0.3).fit(X)
        with mode.counting() as costs:
            model(query)
    assert len(costs.launches) <= 596 and len(costs.stalls) <= 2


def exact(query, data, width):
    distances = torch.cdist(query, data, compute_mode="donot_use_mm_for_euclid_dist")
    return torch.distributions.Normal(0.0, width).log_prob(distances).logsumexp(-1) + (
        (data.shape[-1] - 1) * torch.distributions.Normal(0.0, width).log_prob(width * 0)
        - width.new_tensor(data.shape[-2]).log()
    )


@pytest.fixture
def small_tiles(monkeypatch):
    from torchdensity._engine import tiles
    from torchdensity._engine.torch import distances, sum

    monkeypatch.setattr(sum, "_ACCELERATOR_PRUNING", tiles.TileShape(16, 16, 1, 1))
    monkeypatch.setattr(distances, "_ACCELERATOR_TILE", 2**15)
    monkeypatch.setattr(tiles, "_MOST_VISITS", 1500)


@pytest.mark.parametrize(
    ("kind", "dim", "apart"), [("xpu", 2, 9), ("xpu", 5, 0), ("xpu", 5, 1e6), ("mps", 5, 9)]
)
def test_pruned_sums_without_triton_are_exact(small_tiles, kind, dim, apart):
    """At 1e6 apart the products are in doubt, so each tile checks its own."""
    query, data = (torch.randn(2, n, dim) + apart * torch.randint(3, (2, n, 1)) for n in (333, 555))
    inputs = [x.double().requires_grad_() for x in (query, data)]
    expected = exact(*inputs, torch.tensor(0.3).double())
    with stand_in(kind) as mode:
        given = [x.to(mode.device).requires_grad_() for x in (query, data)]
        with mode.counting() as costs:
            value = F.kde_log_prob(*given, 0.3)
        slopes = [slope.cpu() for slope in torch.autograd.grad(value.sum(), given)]
        value = value.detach().cpu()
    torch.testing.assert_close(value.double(), expected.detach(), atol=1e-4, rtol=1e-5)
    for ours, theirs in zip(slopes, torch.autograd.grad(expected.sum(), inputs), strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=5e-3, rtol=1e-3)
    if kind == "xpu" and apart < 100:
        assert len(costs.stalls) <= 3  # One for each of two schedules, and one for all products.


def test_neighbours_are_exact_with_the_schedule_in_chunks(monkeypatch):
    monkeypatch.setattr("torchdensity._engine.tiles._MOST_VISITS", 70)
    query, data = torch.randn(4200, 2), torch.randn(4100, 2)
    with td.use_backend("torch"):
        distances, rows = F.knn(query, data, 2)
    expected = torch.cdist(query[::9].double(), data.double()).topk(2, largest=False)
    torch.testing.assert_close(distances[::9], expected.values.float())
    assert torch.equal(rows[::9], expected.indices)


def test_means_are_exact_with_the_schedule_in_chunks(monkeypatch):
    monkeypatch.setattr("torchdensity._engine.tiles._MOST_VISITS", 70)
    query, data = torch.randn(4200, 2), torch.randn(4100, 2)
    with td.use_backend("torch"):
        means = F.kernel_mean(query, data, data.sin(), 0.1)
    shares = (-50 * torch.cdist(query[::9].double(), data.double()).square()).softmax(1)
    torch.testing.assert_close(means[::9], shares.float() @ data.sin(), atol=1e-4, rtol=0)


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler.\nPlease specify via CC.")


def results(check, device):
    inputs = [(torch.arange(n * check.dim) * 1.7).sin().view(n, -1) for n in (9, 40)]
    inputs = [x.to(device, check.dtype).requires_grad_(check.gradients) for x in inputs]
    value = check.run(*inputs)
    slopes = torch.autograd.grad(value.sum(), inputs) if check.gradients else ()
    return [x.detach().cpu() for x in (value, *slopes)]


@needs_triton
def test_a_failing_triton_warns_once_and_torch_answers():
    with td.use_backend("torch"):
        expected = [results(check, "cpu") for check in CHECKS]
    with (
        stand_in("cuda", no_compiler) as mode,
        warnings.catch_warnings(record=True) as warned,
        td.record_passes() as passes,
    ):
        warnings.simplefilter("always")
        found = [results(check, mode.device) for check in CHECKS]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert len(warned) == 1 and "Failed to find C compiler" in str(warned[0].message)
    assert {each.backend for each in passes} == {"torch"}


@needs_triton
def test_a_failure_in_the_backward_pass_alone_is_survived():
    def launch(kernel, *_):
        if kernel.fn.__name__ not in ("parts_kernel", "finish_kernel"):
            no_compiler()

    # The fall-back starts from the inputs again, so the forward kernels need not have run.
    with stand_in("cuda", launch) as mode, pytest.warns(RuntimeWarning, match="C compiler"):
        found = results(CHECKS[0], mode.device)
    torch.testing.assert_close(found[1:], results(CHECKS[0], "cpu")[1:], atol=1e-4, rtol=1e-3)


def test_forcing_triton_leaves_the_hosts_share_of_the_work_alone(monkeypatch):
    query, data = torch.randn(5, 2), torch.randn(9, 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with td.use_backend("triton"):
        value = F.kde_log_prob(query, data, 0.5)
    torch.testing.assert_close(value, exact(query, data, torch.tensor(0.5)))


@needs_triton
def test_forced_triton_raises_and_so_does_a_full_device():
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with (
        stand_in("cuda", no_compiler) as mode,
        td.use_backend("triton"),
        pytest.raises(RuntimeError, match="C compiler"),
    ):
        results(CHECKS[0], mode.device)
    with stand_in("cuda", full) as mode, pytest.raises(torch.OutOfMemoryError):
        results(CHECKS[0], mode.device)

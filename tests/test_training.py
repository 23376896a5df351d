"""Inside a training script: optimisers, transforms, the compiler and several processes."""

import gc

import pytest
import torch
import torch.distributed as dist
from brute_force import log_density, random_bandwidth
from torch import func, nn

import torchdensity as td
from torchdensity.functional import kde_log_prob

KINDS = ["scalar", "diagonal", "full"]


def inputs(kind="diagonal"):
    """Queries, data, bandwidth, weights and scales."""
    sizes = [(3, 2), (5, 2), (5,), (5,)]
    query, data, weights, scales = (torch.rand(size, dtype=torch.float64) + 0.5 for size in sizes)
    return query, data, random_bandwidth(kind, 2, 0.8), weights, scales


def ours(query, data, bandwidth, weights, scales, kernel="gaussian"):
    bandwidth = (bandwidth + bandwidth.mT) / 2 if bandwidth.ndim == 2 else bandwidth
    return kde_log_prob(query, data, bandwidth, kernel, weights, scales=scales)


def theirs(query, data, bandwidth, weights, scales):
    return log_density(query, data, bandwidth, weights=weights, scales=scales)[0]


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [*((kind, "gaussian") for kind in KINDS), ("scalar", "logistic"), ("diagonal", "triweight")],
)
def test_gradcheck_and_gradgradcheck(backend, kind, kernel):
    values = [x.requires_grad_() for x in inputs(kind)]
    assert torch.autograd.gradcheck(lambda *x: ours(*x, kernel), values, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *x: ours(*x, kernel), values, fast_mode=True)


def test_second_derivatives_across_chunks(monkeypatch):
    monkeypatch.setattr("torchdensity._engine.plain._CHUNK_ELEMENTS", 1)
    assert torch.autograd.gradgradcheck(ours, [x.requires_grad_() for x in inputs()])


def total(function):
    return lambda *values: function(*values).sum()


TRANSFORMS = {
    "grad": lambda f, n: func.grad(total(f), n),
    "jacrev": lambda f, n: func.jacrev(f, n),
    "jacfwd": lambda f, n: func.jacfwd(f, n),
    "hessian": lambda f, n: func.hessian(total(f), n),
    "jacfwd-jacfwd": lambda f, n: func.jacfwd(func.jacfwd(total(f), n), n),
    "jacrev-jacrev": lambda f, n: func.jacrev(func.jacrev(total(f), n), n),
    "third": lambda f, n: func.jacrev(func.jacrev(func.jacrev(total(f), n), n), n),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("argument", range(4))
def test_transforms_are_right(name, argument):
    values = inputs()
    actual, expected = (TRANSFORMS[name](f, argument)(*values) for f in (ours, theirs))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("kind", ["diagonal", "full"])
@pytest.mark.parametrize("argument", range(5))
def test_vmap_alone_inside_and_outside_grad(kind, argument):
    values = list(inputs(kind))
    values[argument] = torch.stack([values[argument], values[argument] * 1.3])
    axes = tuple(0 if i == argument else None for i in range(5))
    every = tuple(range(5))
    for transform in (
        lambda f: func.vmap(f, axes),
        lambda f: func.vmap(func.grad(total(f), every), axes),
        lambda f: func.grad(total(func.vmap(f, axes)), every),
    ):
        torch.testing.assert_close(transform(ours)(*values), transform(theirs)(*values))


def test_transforms_through_a_fitted_module():
    query, data, bandwidth, weights, scales = inputs()
    kde = td.KernelDensity(bandwidth).fit(data, sample_weight=weights, sample_scale=scales)
    expected = func.grad(total(theirs))(query, data, bandwidth, weights, scales)
    torch.testing.assert_close(func.vmap(func.grad(kde))(query), expected)
    with torch.autograd.forward_ad.dual_level():
        dual = kde(torch.autograd.forward_ad.make_dual(query, torch.ones_like(query)))
        torch.testing.assert_close(
            torch.autograd.forward_ad.unpack_dual(dual).tangent, expected.sum(1)
        )


@pytest.mark.parametrize("kind", KINDS)
def test_an_optimiser_made_before_fit_reaches_the_optimum(kind):
    data = torch.randn(150, 2) * torch.tensor([1.0, 2.0]) * 1e4
    kde = td.KernelDensity("scott", bandwidth_type=kind, trainable=True)
    optimiser, rows = torch.optim.Adam(kde.parameters(), 0.05), torch.arange(150)
    kde.fit(data)
    for _ in range(200):
        optimiser.zero_grad()
        (-kde(data, exclude=rows).mean()).backward()
        optimiser.step()
    best = td.KernelDensity("loo", bandwidth_type=kind).fit(data).bandwidth_
    torch.testing.assert_close(kde.bandwidth_, best, atol=0.02 * best.max().item(), rtol=0)


def test_two_points_from_a_wide_start():
    kde = td.KernelDensity(50.0, trainable=True).fit([0, 2])
    optimiser = torch.optim.SGD(kde.parameters(), 0.2)
    for _ in range(80):
        optimiser.zero_grad()
        (-kde.loo_log_prob().mean()).backward()
        optimiser.step()
    assert kde.bandwidth_.item() == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [-1e3, 1e3])
def test_any_parameter_value_is_a_valid_bandwidth(kind, size):
    data = torch.randn(20, 2).double()
    kde = td.KernelDensity("scott", bandwidth_type=kind, trainable=True).fit(data)
    nn.init.constant_(kde.log_stretch, size)
    assert kde(data).isfinite().all()
    assert (torch.linalg.eigvalsh(kde.bandwidth_) if kind == "full" else kde.bandwidth_).min() > 0


def test_a_trained_state_loads_into_trainable_and_fixed_models():
    data = torch.randn(30, 2)
    kde = td.KernelDensity("scott", bandwidth_type="full", trainable=True).fit(data)
    nn.init.normal_(kde.log_stretch, std=0.3)
    for trainable in (False, True):
        fresh = td.KernelDensity("scott", trainable=trainable)
        held = list(fresh.parameters())
        fresh.load_state_dict(kde.state_dict())
        torch.testing.assert_close(fresh(data), kde(data))
        assert [id(p) for p in fresh.parameters()] == [id(p) for p in held]


def test_rsample_carries_the_bandwidths_gradient():
    kde = td.KernelDensity(2.0, trainable=True).fit([0.0])
    kde.rsample(100_000).square().mean().backward()
    assert kde.log_stretch.grad.item() == pytest.approx(8, rel=0.03)


def step(model, *arguments):
    value = model(*arguments)
    return value, torch.autograd.grad(value.sum(), [arguments[0], *model.parameters()])


@pytest.mark.parametrize(
    ("kind", "kernel", "compiler"),
    [
        ("diagonal", "gaussian", "inductor"),
        ("full", "logistic", "aot_eager"),
        ("scalar", "gaussian", "aot_eager"),
    ],
)
def test_compiles_as_one_graph(kind, kernel, compiler):
    torch.compiler.reset()
    data = torch.randn(50, 3)
    kde = td.KernelDensity("scott", kernel=kernel, bandwidth_type=kind, trainable=kind != "scalar")
    kde.fit(data, sample_weight=torch.rand(50))
    compiled = torch.compile(kde, fullgraph=True, backend=compiler)
    for count in (8, 13):
        arguments = data[:count].clone().requires_grad_(), torch.arange(count)
        torch.testing.assert_close(
            step(compiled, *arguments), step(kde, *arguments), atol=1e-4, rtol=1e-4
        )


def test_the_functional_form_compiles_with_dynamic_shapes():
    torch.compiler.reset()
    values = [x.requires_grad_() for x in inputs()]
    compiled = torch.compile(total(ours), fullgraph=True, dynamic=True, backend="aot_eager")
    actual, expected = (torch.autograd.grad(f(*values), values) for f in (compiled, total(theirs)))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["grad", "jacfwd"])
def test_a_transform_under_the_compiler_is_right_or_raises(name):
    torch.compiler.reset()
    values = inputs()
    try:
        actual = torch.compile(TRANSFORMS[name](ours, 0), fullgraph=True, backend="aot_eager")(
            *values
        )
    except RuntimeError:
        return
    torch.testing.assert_close(actual, TRANSFORMS[name](theirs, 0)(*values))


def test_autocast(backend):
    layer, data = nn.Linear(4, 12), torch.randn(40, 12)
    with torch.autocast(data.device.type, torch.bfloat16):
        features = layer(torch.randn(10, 4))
        value = td.KernelDensity(1.0).fit(data)(features)
        (actual,) = torch.autograd.grad(value.sum(), features)
    assert value.dtype == torch.float32
    (expected,) = torch.autograd.grad(log_density(features, data, 1.0)[0].sum(), features)
    torch.testing.assert_close(actual, expected)


def _train_on_a_shard(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    shard = torch.randn(40 + 9 * rank, 2) * (1 + rank)
    kde = td.KernelDensity("scott", trainable=True).fit(shard)
    wrapped = nn.parallel.DistributedDataParallel(
        nn.Sequential(kde) if folder.name == "nested" else kde
    )
    arguments = (shard[:20],) if folder.name == "nested" else (shard[:20], torch.arange(20))
    wrapped(*arguments).mean().backward()
    torch.save(
        (shard, kde.data_, kde.bandwidth_.detach(), kde.log_stretch.grad), folder / f"{rank}"
    )
    # Leaving while gloo's threads still hold the last exchange aborts the process.
    dist.barrier()
    del wrapped
    gc.collect()
    dist.destroy_process_group()


@pytest.mark.parametrize("layout", ["top", "nested"])
def test_distributed_data_parallel_keeps_each_ranks_data(tmp_path, layout):
    folder = tmp_path / layout
    folder.mkdir()
    torch.multiprocessing.spawn(_train_on_a_shard, (folder,), nprocs=2)
    results = [torch.load(folder / f"{rank}") for rank in range(2)]
    bandwidth, expected = results[0][2].requires_grad_(), 0
    for shard, kept, own_bandwidth, _ in results:
        assert torch.equal(shard, kept) and torch.equal(own_bandwidth, bandwidth)
        rows = torch.arange(20) if layout == "top" else None
        value = log_density(shard[:20], shard, bandwidth, exclude=rows)[0].mean()
        expected += torch.autograd.grad(value, bandwidth)[0] * bandwidth / 2
    for *_, gradient in results:
        torch.testing.assert_close(gradient, expected, atol=1e-4, rtol=1e-3)

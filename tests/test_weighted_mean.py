"""The weighted mean and the class sums against float64 brute force, with their derivatives."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stand_in import stand_in

import torchdensity as td
from torchdensity._engine.mean import kernel_means
from torchdensity._engine.mean_job import Terms
from torchdensity.functional._prediction import class_log_posterior, kernel_mean

PROFILES = {
    "gaussian": lambda r2: -r2 / 2,
    "exponential": lambda r2: -(r2 + 1e-300).sqrt(),
    "biweight": lambda r2: torch.where(r2 < 1, 2 * (1 - r2).clamp_min(1e-300).log(), -math.inf),
}


def brute_force(terms, kernel="gaussian", classes=1):
    t = Terms(*(x if x is None or not x.is_floating_point() else x.double() for x in terms))
    u = (t.data[:, None] - t.query[:, :, None]) / t.widths[:, None, None]
    logs = PROFILES[kernel](u.square().sum(3))
    if t.log_weights is not None:
        logs = logs + t.log_weights[:, None]
    if t.penalties is not None:
        differs = t.query_codes[:, :, None] != t.data_codes[:, None]
        logs = logs - (differs * t.penalties[:, None, None]).sum(3)
    if t.query_ids is not None:
        logs = logs.masked_fill(t.query_ids[..., None] == t.data_ids[:, None], -math.inf)
    labels = torch.zeros_like(t.data[..., 0]) if t.labels is None else t.labels
    by_class = [logs.where(labels[:, None] == c, -math.inf) for c in range(classes)]
    by_class = torch.stack(by_class, 2)
    empty = (by_class == -math.inf).all(3, keepdim=True)
    by_class = by_class.masked_fill(empty, 0)
    log_sums = by_class.logsumexp(3).masked_fill(empty[..., 0], -math.inf)
    if t.values is None:
        return log_sums, log_sums[..., :0]
    return log_sums, (by_class.softmax(3) * ~empty)[:, :, 0] @ t.values


def random_terms(dtype, batch, m, n, dim, columns, classes, extras, per_axis, apart=0.0):
    def points(count):
        offsets = apart * torch.randint(4, (batch, count, 1))
        return (torch.randn(batch, count, dim) + offsets).to(dtype)

    widths = (0.5 + torch.rand(batch, dim if per_axis else 1, dtype=torch.float64)) * dim**0.5
    terms = Terms(points(m), points(n), widths)
    if classes:
        terms = terms._replace(labels=torch.randint(classes, (batch, n)))
    else:
        terms = terms._replace(values=torch.randn(batch, n, columns, dtype=dtype))
    if extras:
        terms = terms._replace(
            log_weights=torch.randn(batch, n, dtype=dtype),
            penalties=3 * torch.rand(batch, 2, dtype=dtype),
            query_codes=torch.randint(-1, 3, (batch, m, 2)),
            data_codes=torch.randint(3, (batch, n, 2)),
            query_ids=torch.randint(n, (batch, m)),
            data_ids=torch.arange(n).expand(batch, n),
        )
    return terms


def check(terms, kernel="gaussian", classes=1):
    leaves = [x.requires_grad_() for x in terms if x is not None and x.is_floating_point()]
    ours, exact = kernel_means(terms, kernel, classes), brute_force(terms, kernel, classes)
    tolerance = 1e-4 if terms.data.dtype == torch.float32 else 1e-10
    slack = 30 if kernel == "biweight" else 1
    for a, b in zip(ours, exact, strict=True):
        torch.testing.assert_close(a.double(), b, atol=tolerance * slack, rtol=tolerance / 10)
    upstream = [torch.randn_like(result) for result in ours]
    found = torch.autograd.grad(ours, leaves, upstream)
    expected = torch.autograd.grad(exact, leaves, [g.double() for g in upstream])
    for a, b in zip(found, expected, strict=True):
        limit = 10 * slack * tolerance * (1 + float(b.abs().max()))
        torch.testing.assert_close(a, b, atol=limit, rtol=0)


@given(
    seed=st.integers(0, 999),
    batch=st.integers(1, 2),
    m=st.sampled_from([1, 7, 70]),
    n=st.sampled_from([1, 5, 64, 131]),
    dim=st.sampled_from([1, 2, 3, 14]),
    columns=st.sampled_from([1, 6]),
    classes=st.sampled_from([0, 0, 1, 3, 20]),
    extras=st.booleans(),
    per_axis=st.booleans(),
    apart=st.sampled_from([0.0, 300.0]),
    kernel=st.sampled_from(["gaussian", "gaussian", *PROFILES]),
)
def test_sums_means_and_gradients_match_brute_force(backend, dtype, seed, kernel, **shape):
    torch.manual_seed(seed)
    if dtype == torch.float32 and shape["apart"]:
        shape["m"], shape["n"], shape["classes"] = 70, 131, min(shape["classes"], 1)
    if backend == "triton" and not torch.cuda.is_available():
        shape |= {
            name: min(shape[name], 20 if name in "mn" else 3)
            for name in ("m", "n", "dim", "classes")
        }
    check(random_terms(dtype, **shape), kernel, shape["classes"] or 1)


@pytest.mark.parametrize(("dim", "classes"), [(2, 0), (2, 2), (16, 0)])
def test_pruning_changes_nothing(backend, eager_pruning, monkeypatch, dtype, dim, classes):
    sizes = (300, 700)
    if backend == "triton" and not torch.cuda.is_available():
        if dtype == torch.float64 or dim > 2:
            pytest.skip("too slow in the interpreter")
        sizes = (70, 260)
    from torchdensity._engine.torch import mean, sum

    monkeypatch.setattr(mean, "_PRUNING", sum._PRUNING)
    check(random_terms(dtype, 1, *sizes, dim, 3, classes, True, True, 8.0), classes=classes or 1)


def _inputs(dtype=torch.float64):
    shapes = ((5, 2), (9, 2), (9, 3), (2,), (9,))
    return [(torch.rand(shape, dtype=dtype) + 0.5).requires_grad_() for shape in shapes]


LABELS = torch.arange(9) % 3


def _mean(query, data, values, widths, weights):
    return kernel_mean(query, data, values, widths, weights=weights)


def _posterior(query, data, values, widths, weights):
    return class_log_posterior(query, data, LABELS, widths, weights=weights, num_classes=3)


def _plain(form):
    def plain(query, data, values, widths, weights):
        logits = weights.log() - ((query[:, None] - data) / widths).square().sum(2) / 2
        return logits.softmax(1) @ values if form is _mean else (logits.softmax(1) @ onehot).log()

    onehot = torch.eye(3, dtype=torch.float64, device=LABELS.device)[LABELS]
    return plain


@pytest.mark.parametrize("form", [_mean, _posterior])
def test_transforms_and_second_derivatives_match_plain_torch(form):
    from torch.func import grad, hessian, jacrev, jvp, vmap

    inputs = _inputs()
    query, rest, detached = inputs[0], inputs[1:], tuple(x.detach() for x in inputs)

    def answers(f):
        def loss(*given):
            return f(*given).square().sum()

        first = torch.autograd.grad(loss(*inputs), inputs[:2], create_graph=True)
        penalty = sum(g.square().sum() for g in first)
        return [
            torch.autograd.grad(penalty, inputs, materialize_grads=True),
            jvp(f, detached, detached),
            jacrev(f, (0, 1, 3))(*inputs),
            hessian(loss, 3)(*inputs),
            jacrev(grad(loss, 3), 1)(*inputs),
            vmap(grad(lambda q, x: loss(q[None], x, *rest[1:]), 1), (0, None))(query, rest[0]),
        ]

    torch.testing.assert_close(answers(form), answers(_plain(form)))


@pytest.mark.parametrize("form", [_mean, _posterior])
def test_it_compiles_whole_and_exports(form):
    inputs = _inputs()
    exact = _plain(form)(*inputs)
    result = torch.compile(form, backend="aot_eager", fullgraph=True)(*inputs)
    gradients = [torch.autograd.grad(r.square().sum(), inputs[:2]) for r in (result, exact)]
    torch.testing.assert_close([result, gradients[0]], [exact, gradients[1]])
    module = type("Form", (torch.nn.Module,), {"forward": lambda _, q: form(q, *fixed)})()
    fixed = [x.detach() for x in inputs[1:]]
    shapes = [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(module, (inputs[0].detach(),), dynamic_shapes=shapes)
    torch.testing.assert_close(program.module()(inputs[0][:3]), exact[:3])


def test_a_faint_class_keeps_its_digits(backend):
    data = torch.tensor([[0.0], [100.0], [101.0]])
    result = class_log_posterior(data[:1], data, [0, 2, 2], 1.0, num_classes=4)
    assert result[0].tolist() == pytest.approx([0, -math.inf, -5000, -math.inf], rel=1e-6)


def test_a_far_query_shares_its_gradient_out_exactly(backend):
    data = torch.randn(200, 10, dtype=torch.float64, requires_grad=True)
    query = torch.full((1, 10), 1e9, dtype=torch.float64, requires_grad=True)
    log_sums = kernel_means(Terms(query[None], data[None], torch.ones(1, 1)))[0]
    by_query, by_data = torch.autograd.grad(log_sums.sum(), (query, data))
    torch.testing.assert_close(by_data.sum(0), -by_query[0])
    torch.testing.assert_close(by_query, -query.detach(), rtol=1e-6, atol=0)


def test_a_matrix_bandwidth_far_from_the_origin(backend):
    data, values = (
        torch.randn(40, 2) + torch.tensor([0.0, 1e4]).repeat(20)[:, None],
        torch.randn(40),
    )
    matrix = torch.tensor([[1.0, 0.7], [0.7, 0.8]], dtype=torch.float64)
    u = data.double()[:9, None] - data.double()
    exact = (-((u @ matrix.inverse()) * u).sum(2) / 2).softmax(1) @ values.double()
    torch.testing.assert_close(kernel_mean(data[:9], data, values, matrix), exact.float())


def test_padding_may_hold_anything(backend):
    query, data, values = torch.randn(2, 4, 2), torch.randn(2, 6, 2), torch.randn(2, 6, 3)
    labels = torch.arange(12).reshape(2, 6) % 2
    mask, query_mask = torch.arange(6) < torch.tensor([[6], [3]]), torch.arange(4) < 3
    data[~mask], values[~mask], labels[~mask], query[:, 3] = math.nan, math.inf, -100, math.nan
    leaves = query.requires_grad_(), data.requires_grad_()
    for form, carried in ((kernel_mean, values), (class_log_posterior, labels)):
        result = form(query, data, carried, 1.0, mask=mask, query_mask=query_mask)
        torch.testing.assert_close(
            result[1, :3], form(query[1, :3], data[1, :3], carried[1, :3], 1)
        )
        by_query, by_data = torch.autograd.grad(result.square().sum(), leaves)
        assert by_query.isfinite().all() and by_data.isfinite().all()
        assert not (result[:, 3].any() or by_query[:, 3].any() or by_data[~mask].any())


def test_an_overflow_gives_nan_rather_than_an_error(backend):
    query, data, values = torch.randn(3, 2), torch.randn(6, 2, requires_grad=True), torch.randn(6)
    query[1, 0] = math.inf
    result = kernel_mean(query, data, values, 1.0)
    assert result.isnan().tolist() == [False, True, False]
    assert torch.autograd.grad(result[[0, 2]].sum(), data)[0].isfinite().all()
    spoiled = class_log_posterior(query, data / torch.arange(6)[:, None], [0, 1] * 3, 1.0)
    assert spoiled.isnan().all() and torch.autograd.grad(spoiled.sum(), data)[0].isnan().all()


def test_out_of_reach_gives_zero_or_the_shares(backend):
    data, query = torch.tensor([[0.0], [1.0], [2.0]]), torch.tensor([[9.0]])
    assert kernel_mean(query, data, data, 1.0, "biweight").item() == 0
    shares = class_log_posterior(query, data, [0, 0, 1], 1.0, "biweight").exp()
    assert shares[0].tolist() == pytest.approx([2 / 3, 1 / 3])
    assert kernel_mean(query[:0], data, data, 1.0).shape == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [0.5, 1, 1]}, "whole class numbers"),
        ({"labels": ["a", "b", "a"]}, "KernelDensityClassifier"),
        ({"labels": [0, -1, 1]}, "from 0 to 1"),
        ({"labels": [0, 1]}, "each of the 3 rows"),
        ({"bandwidth": [-1.0]}, "positive and finite"),
        ({"weights": [1.0, -1.0, 1.0]}, "non-negative"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    data = torch.randn(3, 1)
    with pytest.raises((TypeError, ValueError), match=message):
        class_log_posterior(data, data, **{"labels": [0, 1, 1], "bandwidth": 1.0} | arguments)


@given(
    seed=st.integers(0, 999),
    m=st.sampled_from([1, 33, 150]),
    n=st.sampled_from([2, 64, 135]),
    dim=st.sampled_from([1, 4, 37]),
    classes=st.sampled_from([0, 1, 3, 40]),
    excluding=st.booleans(),
    offset=st.sampled_from([0.0, 1e4]),
)
def test_the_path_for_small_calls_matches_brute_force(
    dtype, seed, m, n, dim, classes, excluding, offset
):
    torch.manual_seed(seed)
    terms = random_terms(dtype, 1, m, n, dim, 5, classes, False, False)
    terms = terms._replace(query=terms.query + offset, data=terms.data + offset)
    exclude = torch.randint(n, (m,)) if excluding else None
    if excluding:
        terms = terms._replace(query_ids=exclude[None], data_ids=torch.arange(n)[None])
    leaves = [x.requires_grad_() for x in terms[:4] if x is not None]
    log_sums, means = brute_force(terms, classes=classes or 1)
    query, data, width = terms.query[0], terms.data[0], terms.widths[0, 0]
    with td.use_backend("numba"):
        if classes:
            options = {"num_classes": classes, "exclude": exclude}
            ours = class_log_posterior(query, data, terms.labels[0], width, **options)
        else:
            ours = kernel_mean(query, data, terms.values[0], width, exclude=exclude)
    exact, tolerance = (
        log_sums[0].log_softmax(1) if classes else means[0],
        torch.finfo(dtype).eps * 1e3,
    )
    assert type(ours.grad_fn).__name__ == "_DirectBackward"
    torch.testing.assert_close(ours.double(), exact, atol=tolerance, rtol=tolerance)
    upstream = torch.randn_like(ours) * ours.isfinite()
    expected = torch.autograd.grad(exact, leaves, upstream.double())
    for twice in (False, True):
        found = torch.autograd.grad(ours, leaves, upstream, retain_graph=True, create_graph=twice)
        for a, b in zip(found, expected, strict=True):
            limit = 100 * tolerance * (1 + float(b.abs().max()))
            torch.testing.assert_close(a, b, atol=limit, rtol=0)


@pytest.mark.parametrize("form", [_mean, _posterior])
def test_a_training_step_never_stalls_a_device(form):
    with stand_in("xpu") as mode:
        query, data, values, widths, weights = (x.detach().to(mode.device) for x in _inputs())
        labels, rows = LABELS.to(mode.device), torch.arange(5).to(mode.device)
        options = {"weights": weights, "exclude": rows}
        with mode.counting() as costs:
            if form is _mean:
                result = kernel_mean(query.requires_grad_(), data, values, widths, **options)
            else:
                options["num_classes"] = 3
                result = class_log_posterior(
                    query.requires_grad_(), data, labels, widths, **options
                )
            result.sum().backward()
        assert costs.stalls == []

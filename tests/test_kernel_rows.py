"""Counts, groups, streams and banks of rows in a kernel density."""

import copy
import math
import pickle

import pytest
import torch

import torchdensity as td


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@pytest.mark.parametrize("bandwidth", [0.3, "scott"])
def test_counts_equal_repeated_rows(bandwidth):
    X, counts, weights = normal(50, 2), torch.randint(1, 9, (50,)), torch.rand(50).double() + 0.5
    table = td.KernelDensity(bandwidth).fit(X, sample_weight=weights, counts=counts)
    raw = td.KernelDensity(bandwidth).fit(
        X.repeat_interleave(counts, 0), sample_weight=weights.repeat_interleave(counts)
    )
    query = normal(20, 2)
    torch.testing.assert_close(table(query), raw(query))
    torch.testing.assert_close(table.loo_log_prob().repeat_interleave(counts), raw.loo_log_prob())
    torch.testing.assert_close(table.p_value(query), raw.p_value(query))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"counts": [1, 0.5, 2]}, "whole"),
        ({"counts": [1, -1, 2]}, "counts"),
        ({"groups": [1]}, "groups"),
    ],
)
def test_bad_counts_and_groups(options, cause):
    with pytest.raises(ValueError, match=cause):
        td.KernelDensity(1).fit([0, 1, 2], **options)


def test_a_group_is_held_out_whole_across_batches():
    X = normal(30, 2)
    names = ["ann", "bo", "cy"] * 10
    model = (
        td.KernelDensity(0.5).fit(X[:12], groups=names[:12]).partial_fit(X[12:], groups=names[12:])
    )
    others = [td.KernelDensity(0.5).fit(X[torch.arange(30) % 3 != g]) for g in range(3)]
    expected = torch.stack([others[i % 3](X[i]) for i in range(30)])
    torch.testing.assert_close(model._held_out_log_prob(None), expected)


@pytest.mark.parametrize("bandwidth", [0.3, "scott"])
def test_a_bank_equals_a_fit_to_its_newest_rows(bandwidth):
    X, weights, query = normal(400, 2), torch.rand(400).double(), normal(5, 2)
    bank, seen = td.KernelDensity(bandwidth, max_rows=50), 0
    for size in (20, 7, 40, 1, 120, 3, 3, 30):
        bank.partial_fit(X[seen : seen + size], sample_weight=weights[seen : seen + size])
        seen += size
        newest = slice(max(0, seen - 50), seen)
        fresh = td.KernelDensity(bandwidth).fit(X[newest], sample_weight=weights[newest])
        for model in (copy.deepcopy(bank), pickle.loads(pickle.dumps(bank)), bank):
            assert torch.equal(model.data_, X[newest])
            torch.testing.assert_close(model(query), fresh(query))


@pytest.mark.parametrize("options", [{"bandwidth": "loo"}, {"bandwidth": 0.4, "trainable": True}])
def test_a_learned_bandwidth_survives_the_bank_and_new_data(options):
    model, query = td.KernelDensity(max_rows=100, **options).fit(normal(100, 2)), normal(5, 2)
    for parameter in model.parameters():
        parameter.data += 0.3
    learned = model.bandwidth_.detach()
    for change in (model.partial_fit, model.partial_fit, model.replace_data):
        change(X := 5 * normal(100, 2))
        torch.testing.assert_close(model.bandwidth_, learned)
        torch.testing.assert_close(model(query), td.KernelDensity(learned).fit(X)(query))
    assert not torch.allclose(model.fit(X).bandwidth_, learned)


def test_auto_chooses_again_when_the_rows_have_doubled():
    X, query = normal(200, 2).exp(), normal(9, 2).exp()
    stream = td.KernelDensity().fit(X[:100])
    same_choice = copy.deepcopy(stream).replace_data(X[:199])
    stream.partial_fit(X[100:150]).partial_fit(X[150:199])
    torch.testing.assert_close(stream(query), same_choice(query))
    torch.testing.assert_close(stream.partial_fit(X[199:])(query), td.KernelDensity().fit(X)(query))


def test_a_stream_of_batches_builds_its_kernels_once(monkeypatch):
    from torchdensity._selection import auto

    model, builds, build = td.KernelDensity().fit(normal(100, 2)), [], auto.build
    monkeypatch.setattr(auto, "build", lambda *given: builds.append(1) or build(*given))
    for batch in normal(10, 5, 2):
        model.partial_fit(batch)
    assert model(batch).isfinite().all() and len(model.data_) == 150 and len(builds) == 1


def test_derived_state_follows_the_rows_and_the_settings():
    model = td.KernelDensity("scott").fit(torch.arange(4).double())
    model.data_.mul_(100)
    assert model.partial_fit([400]).bandwidth_.item() == pytest.approx(114.5977, rel=1e-6)
    model = td.KernelDensity("scott", adaptive=True).fit(normal(50))
    assert model.set_params(adaptive=False).partial_fit(normal(5)).scales_ is None


def test_a_model_made_in_inference_mode_trains_outside_it():
    with torch.inference_mode():
        model = td.KernelDensity(0.5, trainable=True).fit(torch.tensor([0.0]))
        model([1.0])
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    (-model([1.0])).backward()
    optimiser.step()
    # d log p / d log h = x^2 / h^2 - 1 = 3
    assert model.bandwidth_.item() == pytest.approx(0.5 * math.exp(0.3))


def test_a_trained_bandwidth_is_never_stale_and_keeps_the_sorted_data(monkeypatch):
    layout = pytest.importorskip("torchdensity._engine.numba.layout")
    X, query = torch.randn(40_000, 5), torch.randn(64, 5)
    model = td.KernelDensity(torch.full((5,), 0.3), trainable=True).fit(X)
    stretches = torch.tensor([[0.2] * 5, [-0.5, 0, 0.1, 0.3, 0]])
    expected = [td.KernelDensity(0.3 * s.exp()).fit(X)(query) for s in stretches]
    with td.use_backend("numba"):
        model(X[:1000])
        monkeypatch.delattr(layout, "build_tree")
        for stretch, scores in zip(stretches, expected, strict=True):
            model.log_stretch.data.copy_(stretch)
            torch.testing.assert_close(model.score_samples(query), scores, atol=2e-4, rtol=2e-5)


@pytest.mark.parametrize("text", ["500 m", "0.5km", f"{math.degrees(500 / 6_371_008.8)} deg"])
def test_a_bandwidth_on_the_sphere_in_its_unit(text):
    model = td.SphericalKernelDensity(text, degrees=True).fit([[10.0, 20.0]])
    assert model.bandwidth_.item() == pytest.approx(500 / 6_371_008.8)
    with pytest.raises(ValueError, match=r"radians.*500 m"):
        td.SphericalKernelDensity(500, degrees=True).fit([[10.0, 20.0]])


def test_masked_rows_count_for_nothing(backend):
    query, data = normal(3, 6, 2).requires_grad_(), normal(3, 9, 2).requires_grad_()
    mask, query_mask = torch.arange(9) < torch.tensor([[9], [4], [0]]), torch.arange(6) < 5
    padded = (query.where(query_mask[:, None], math.nan), data.where(mask[..., None], math.nan))
    value = td.functional.kde_log_prob(*padded, 0.7, mask=mask, query_mask=query_mask)
    expected = torch.zeros_like(value)
    for b, count in enumerate((9, 4)):
        squares = torch.cdist(query[b, :5], data[b, :count]).square()
        expected[b, :5] = (-squares / 0.98).logsumexp(1) - math.log(count * 0.98 * math.pi)
    torch.testing.assert_close(value, expected)
    gradients = (torch.autograd.grad(v.sum(), (query, data)) for v in (value, expected))
    torch.testing.assert_close(*gradients)

"""Every verb of every estimator, and every function, gives on a device what it gives on the CPU."""

import copy
import math
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from fixtures.command import run
from sklearn.base import clone
from stand_in import stand_in

import torchdensity as td
from torchdensity import functional as F
from torchdensity._runtime.medians import median_along
from torchdensity.distributed import ShardedKernelDensity, ShardedNeighbors

WALLS = [(-9, None), (-9, 20)]
MODELS = {
    "density": td.KernelDensity(),
    "density-local": td.KernelDensity(bandwidth_type="local", warp=True, bounds=WALLS),
    "density-loo": td.KernelDensity(
        "loo", adaptive=True, bounds=[WALLS[0], None], period=[None, 30]
    ),
    "density-matrix": td.KernelDensity("scott", bandwidth_type="full", trainable=True, max_rows=70),
    "density-compact": td.KernelDensity("sheather-jones", "biweight"),
    "sphere": td.SphericalKernelDensity("loo"),
    "histogram": td.HistogramDensity(),
    "neighbors": td.KNeighborsDensity(3),
    "neighbors-cosine": td.KNeighborsDensity(3, metric="cosine"),
    "neighbors-classifier": td.KNeighborsClassifier(3, "distance", metric="manhattan"),
    "outliers": td.OutlierDetector(),
    "kernel-classifier": td.KernelDensityClassifier(),
    "regressor": td.KernelRegressor(degree=1),
    "conditional": td.ConditionalKernelDensity(),
    "mean-shift": td.MeanShift(),
    "mean-shift-flat": td.MeanShift(3.0, "flat", bin_seeding=True),
}
VERBS = {
    "score_samples": lambda m, X, y: m.score_samples(X, *[y] * hasattr(m, "quantile")),
    "predict": lambda m, X, y: m.predict(X),
    "predict_proba": lambda m, X, y: m.predict_proba(X),
    "p_value": lambda m, X, y: m.p_value(X),
    "loo_log_prob": lambda m, X, y: m.loo_log_prob(),
    "loo_loss": lambda m, X, y: m.loo_loss(),
    "kneighbors": lambda m, X, y: m.kneighbors(X)[0],
    "quantile": lambda m, X, y: m.quantile(X, [0.1, 0.9]),
    "box_probability": lambda m, X, y: m.box_probability(X - 1, X + 1),
    "marginal": lambda m, X, y: m.marginal(0).icdf(m.marginal(0).cdf(X[:, 0])),
    "conditional": lambda m, X, y: m.conditional([0], X[0, :1])(X[:, 1:]),
    "partial_fit": lambda m, X, y: copy.deepcopy(m).partial_fit(X, y)(X),
}


@pytest.fixture(params=["xpu", "mps", *["cuda"] * torch.cuda.is_available()])
def away(request):
    """Gives a context in which its device can be used."""
    if request.param == "cuda":
        from contextlib import nullcontext
        from types import SimpleNamespace

        return lambda: nullcontext(SimpleNamespace(device=torch.device("cuda", 0)))
    return lambda: stand_in(request.param)


def sample(count):
    labels = torch.arange(count) % 2
    return torch.randn(count, 2) + 5 * labels[:, None], labels


def assert_same(there, here, device, name, tolerance=3e-3):
    assert there.device == device, name
    torch.testing.assert_close(
        there.detach().cpu(), here.detach(), atol=tolerance, rtol=tolerance, check_dtype=False,
        msg=lambda text: f"{name}: {text}",
    )  # fmt: skip


def answers(model, X, y):
    compact = getattr(model, "kernel", "") == "biweight"
    absent = ("box_probability", "marginal", "conditional") if compact else ()
    absent += ("loo_loss",) * (getattr(model, "bandwidth", "") == "auto")
    said = {
        n: verb(model, X, y) for n, verb in VERBS.items() if hasattr(model, n) and n not in absent
    }
    X = X.clone().requires_grad_()
    said["forward"] = value = model(y.float(), X) if hasattr(model, "quantile") else model(X)
    if value.requires_grad:
        said["gradient"] = torch.autograd.grad(value.nan_to_num(0, 0, 0).sum(), X)[0]
    return said


def test_the_stand_in_objects_as_a_device_would():
    with stand_in("mps") as mode:
        x = torch.ones(3, device=mode.device, requires_grad=True)
        for mistake in (
            lambda: x + torch.ones(3),
            x.detach().numpy,
            x.double,
            lambda: x.median(0),
            lambda: torch.ones(3)[x > 0],
        ):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()
        with mode.counting() as costs:
            (x[1:] * 2).sum().item()
        (x * x)[:2].sum().backward()
        assert (len(costs.launches), len(costs.stalls), x.grad.device) == (2, 1, mode.device)
        assert x.cpu().is_cpu and x.grad.tolist() == [2, 2, 0]


@pytest.mark.parametrize("axis", [0, 1])
def test_medians_there_are_torchs_own(away, axis):
    values = torch.randn(6, 5)
    values[2, 3] = math.nan
    with away() as mode:
        found = median_along(values.to(mode.device), axis).cpu()
    torch.testing.assert_close(found, values.median(axis).values, equal_nan=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_moved_or_fitted_there(name, away, tmp_path):
    (X, y), (query, labels) = sample(60), sample(6)
    model = clone(MODELS[name]).fit(X, y)
    expected = answers(model, query, labels)
    td.save(model, tmp_path / "model")
    with away() as mode:
        device = mode.device
        X, y, query, labels = (tensor.to(device) for tensor in (X, y, query, labels))
        moved = td.load(tmp_path / "model", device)
        for verb, said in answers(moved, query, labels).items():
            assert_same(
                said,
                expected[verb],
                device,
                verb,
                0.05 if verb in ("p_value", "partial_fit") else 3e-3,
            )

        fitted = clone(MODELS[name]).fit(X, y)
        assert_same(
            answers(fitted, query, labels)["forward"], expected["forward"], device, "fit", 0.1
        )
        verb = getattr(fitted, "predict", None) or fitted.score_samples
        assert isinstance(verb(pd.DataFrame(query.cpu().numpy())), np.ndarray)
        if hasattr(fitted, "sample"):
            drawn = fitted.sample(query, 2) if hasattr(fitted, "quantile") else fitted.sample(9)
            assert drawn.device == device and drawn.isfinite().all()
        if hasattr(fitted, "level"):
            assert math.isfinite(fitted.level(0.5))
        td.save(fitted, tmp_path / "again")
        assert all(t.is_cpu for t in fitted.cpu().state_dict().values())


FUNCTIONS = {
    "kde_log_prob": lambda q, x, y: F.kde_log_prob(q, x, 0.7, weights=x[:, 0].exp(), exclude=y[:6]),
    "kde_log_prob, matrix": lambda q, x, y: F.kde_log_prob(q, x, x.T @ x / 200, mask=y > 0),
    "kernel_mean": lambda q, x, y: F.kernel_mean(q, x, x.square(), 0.7),
    "class_log_posterior": lambda q, x, y: F.class_log_posterior(q, x, y, 2.0),
    "knn": lambda q, x, y: F.knn(q, x, 3)[0],
    "radius_neighbors": lambda q, x, y: F.radius_neighbors(q, x, 1.5)[0],
    "mean_shift": lambda q, x, y: F.mean_shift(q, x, 1.0, steps=2),
    "soft_histogram": lambda q, x, y: F.soft_histogram(x, 3, [(-3, 8)] * 2).square(),
    "entropy": lambda q, x, y: F.entropy(x),
    "kl_divergence": lambda q, x, y: F.kl_divergence(x[:30], x[30:]),
    "mutual_information": lambda q, x, y: F.mutual_information(x, y[:, None]),
    "segment": lambda q, x, y: F.segment((y * 9.0).sort().values.reshape(6, 10), 1.0, 2.0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_gradient(name, away):
    def run(query, data, labels):
        value = FUNCTIONS[name](query, data := data.clone().requires_grad_(), labels)
        if not value.requires_grad:
            return [value]
        return [value, *torch.autograd.grad(value.nan_to_num(0, 0, 0).sum(), data)]

    inputs = sample(6)[0], *sample(60)
    expected = run(*inputs)
    with away() as mode:
        for there, here in zip(run(*(x.to(mode.device) for x in inputs)), expected, strict=True):
            assert_same(there, here, mode.device, name)


@pytest.mark.parametrize("estimator", ["kde", "knn-density", "histogram"])
def test_the_commands(estimator, away, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(sample(60)[0].numpy(), columns=["x", "y"]).to_csv("t.csv", index=False)

    def scores(device):
        run(f"fit t.csv --out model --estimator {estimator} --device {device}")
        run(f"score model t.csv --out s.csv --device {device}")
        return pd.read_csv("s.csv")

    expected = scores("cpu")
    with away() as mode, td.record_passes() as passes:
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: mode.device)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
        found = scores(mode.device.type)
    assert passes[-1].backend != "numba"
    pd.testing.assert_frame_equal(found, expected, atol=0.1, rtol=0.1)


def test_sharded_models(away, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (X, _), (query, _) = sample(60), sample(6)
    expected = td.KernelDensity("scott").fit(X)(query), F.knn(query, X, 3)[0]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with away() as mode:
            X, query = X.to(mode.device), query.to(mode.device)
            scores = ShardedKernelDensity(td.KernelDensity("scott")).fit(X).score_samples(query)
            distances = ShardedNeighbors(td.KNeighborsDensity(3)).fit(X).kneighbors(query)[0]
            for there, here in zip((scores, distances), expected, strict=True):
                assert_same(there, here, mode.device, "sharded")
    finally:
        dist.destroy_process_group()

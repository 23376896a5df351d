"""Fitted state through casts, copies, averages and exports: never spoiled, and never stale."""

import copy
import io
import pickle
import pickletools
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from fixtures.estimators import ESTIMATORS, sample
from sklearn.base import clone
from torch import nn
from torch.optim import swa_utils

import torchdensity as td
from torchdensity._runtime import tensors
from torchdensity.estimators import fitted
from torchdensity.estimators.base import Estimator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(params=ESTIMATORS)
def model(request):
    return clone(ESTIMATORS[request.param])


@pytest.mark.parametrize("cast", ["half", "bfloat16", "float"])
@pytest.mark.parametrize("unit", [1e5, 1e-60, 1e60])
def test_a_cast_spoils_no_weight(cast, unit):
    weights = [unit, 3 * unit]
    kde = getattr(td.KernelDensity(1.0).fit([0, 1], sample_weight=weights), cast)()
    # log((1 + 3 exp(-1/2)) / (4 sqrt(2 pi)))
    assert kde(torch.zeros(())).item() == pytest.approx(-1.268641, abs=1e-5)
    histogram = getattr(td.HistogramDensity(2, (0, 2)).fit([0, 1], sample_weight=weights), cast)()
    assert histogram(torch.zeros(())).exp().item() == pytest.approx(0.25)
    for classifier in (td.KNeighborsClassifier(2), td.KernelDensityClassifier(1.0)):
        getattr(classifier.fit([0, 1], [0, 1], weights), cast)()
        np.testing.assert_allclose(classifier.predict_proba(torch.tensor(0.5)), [0.25, 0.75], 1e-5)


def test_half_keeps_totals_widths_and_data_beyond_its_range():
    rows = torch.arange(140_000) % 2
    classifier = td.KNeighborsClassifier(1, priors=[0.5, 0.5]).fit(rows.float(), rows).half()
    assert classifier.predict_proba(torch.tensor(0.9)).tolist() == [0, 1]
    for width, trainable in ((1e-9, False), (1e5, False), (1e5, True)):
        kde = td.KernelDensity(width, trainable=trainable).fit([0.0, 100 * max(width, 1)]).half()
        expected = -np.log(2 * width * np.sqrt(2 * np.pi))
        assert kde(torch.zeros(())).item() == pytest.approx(expected, abs=1e-4)


def test_moving_and_loading_need_no_float64(model, monkeypatch):
    X, y = sample()
    expected, state = model.fit(X, y)(X), model.state_dict()
    for module in (tensors, fitted):
        monkeypatch.setattr(module, "widest_float", lambda device: torch.float32)

    def to_such_a_device(tensor):
        assert tensor.dtype != torch.float64
        return tensor.clone()

    loaded = clone(model)
    loaded.load_state_dict(state)
    for each in (model._apply(to_such_a_device), loaded):
        assert all(t.dtype != torch.float64 for t in (*each._fitted_tensors(), *each.parameters()))
    monkeypatch.undo()
    torch.testing.assert_close(loaded(X), expected, atol=1e-2, rtol=1e-3)


def _from_checkpoint(model, _):
    fresh = clone(model)
    fresh.load_state_dict(model.state_dict())
    return fresh


def _from_file(model, path):
    td.save(model, path)
    return td.load(path)


def _from_average(model, _):
    average = swa_utils.AveragedModel(clone(model).fit(*sample()), use_buffers=True)
    average.update_parameters(model)
    return average.module


SAME_MODEL = [
    _from_checkpoint,
    _from_file,
    _from_average,
    lambda model, _: copy.deepcopy(model),
    lambda model, _: copy.copy(model),
    lambda model, _: pickle.loads(pickle.dumps(model)),
    lambda model, _: model.to("cpu").eval(),
    lambda model, _: model.float().double(),
    lambda model, _: model.half().double(),
]
# Arguments to switch between; each setting leaves a model that its rows alone determine.
MACHINES = {
    "kde": (
        td.KernelDensity("scott"),
        {
            "bandwidth": ["scott", "silverman", 0.5],
            "adaptive": [False, True],
            "kernel": ["gaussian", "exponential"],
            "period": [None, 64],
        },
    ),
    "trainable": (td.KernelDensity(0.5, trainable=True), {"rtol": [None, 1e-12]}),
    "sphere": (td.SphericalKernelDensity("scott"), {"bandwidth": ["scott", 0.3]}),
    "histogram": (td.HistogramDensity(8, (-32, 32)), {}),
    "neighbors": (td.KNeighborsDensity(3), {"n_neighbors": [3, 5]}),
    "vote": (td.KNeighborsClassifier(3, "distance"), {"priors": [None, [0.9, 0.1]]}),
    "classifier": (td.KernelDensityClassifier("scott"), {"priors": [None, [0.9, 0.1]]}),
    "auto": (td.KernelDensity(), {}),
    "regressor": (td.KernelRegressor(1.0), {"degree": [0, 1]}),
    "conditional": (td.ConditionalKernelDensity(1.0, 0.5), {}),
    "outliers": (td.OutlierDetector(), {"alpha": [0.01, 0.1]}),
    "mean-shift": (td.MeanShift(1.5), {"assign": ["basin", "nearest"]}),
}


def _batch(count=16):
    """Values that half precision holds exactly, so that casts lose nothing."""
    X, y = sample(count)
    return (X * 64).round() / 64 + 2**-7, y


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", MACHINES)
def test_any_history_leaves_the_model_that_a_fresh_fit_gives(name, seed, tmp_path):
    choices, (template, settings) = random.Random(seed), MACHINES[name]
    (X, y), queries, history = _batch(), sample(9)[0], []
    model, stretch = clone(template).fit(X, y), 0.0
    fresh = copy.deepcopy(model)
    for _ in range(8 if name == "auto" else 24):
        action = choices.choice(["fit", "append", "append", "edit", "step", *["same"] * 4])
        action = "fit" if action == "append" and len(X) > 60 + 90 * (name != "auto") else action
        if action in ("fit", "append") and settings:
            key = choices.choice(list(settings))
            history.append({key: choices.choice(settings[key])})
            model.set_params(**history[-1])
        history.append(action)
        if action == "edit" and name in ("kde", "neighbors") and X.abs().max() < 15:
            model.data_.mul_(2)
            X, action = 2 * X, "append"
        if action == "append" and hasattr(model, "partial_fit"):
            # "auto" chooses again once the rows have doubled.
            more, labels = _batch(len(X) if name == "auto" else 16)
            model.partial_fit(more, labels)
            X, y = torch.cat([X, more]), torch.cat([y, labels])
        elif action in ("fit", "append"):
            (X, y), stretch = _batch(), 0.0
            model.fit(X, y)
        elif action == "step" and name == "trainable":
            model.log_stretch.grad = torch.full_like(model.log_stretch, -1)
            torch.optim.SGD(model.parameters(), lr=0.25).step()
            stretch += 0.25
        elif action == "same":
            # Unit vectors do not survive rounding.
            history.append(way := choices.randrange(len(SAME_MODEL) - 2 * (name == "sphere")))
            model = SAME_MODEL[way](model, tmp_path / "model")
        if name == "trainable":
            fresh = td.KernelDensity(0.5 * np.exp(stretch)).fit(X, y)
        elif action in ("fit", "append"):
            fresh = clone(model).fit(X, y)
        given = (queries[:, 0] / 5, queries) if name == "conditional" else (queries,)
        for verb in ("forward", "p_value"):
            if hasattr(model, verb):
                actual, expected = (getattr(each, verb)(*given).detach() for each in (model, fresh))
                slack = 1e-2 if name == "mean-shift" else 1e-6
                np.testing.assert_allclose(
                    actual, expected, 1e-6, slack, err_msg=f"{verb} {history}"
                )


def test_a_pickle_names_no_internal_class(model):
    model.fit(*sample())(sample()[0])
    texts = {
        text for _, text, _ in pickletools.genops(pickle.dumps(model)) if isinstance(text, str)
    }
    assert {text for text in texts if text.startswith("torchdensity")} == {type(model).__module__}


def test_a_pickle_keeps_the_parameter_that_an_optimiser_holds():
    kde = td.KernelDensity(1.0, trainable=True).fit([0.0, 1.0])
    kde.note = "mine"
    kde, optimiser = pickle.loads(pickle.dumps((kde, torch.optim.SGD(kde.parameters()))))
    assert optimiser.param_groups[0]["params"][0] is kde.log_stretch and kde.note == "mine"


def _by_hand(average, net):
    for ours, theirs in zip(average.module.buffers(), net.buffers(), strict=True):
        ours.data.mul_(0.9).add_(0.1 * theirs.data)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_buffers": True},
        {"use_buffers": True, "avg_fn": swa_utils.get_ema_avg_fn()},
        {"use_buffers": True, "multi_avg_fn": swa_utils.get_ema_multi_avg_fn()},
        None,
    ],
    ids=["parameters", "swa", "ema", "foreach", "by hand"],
)
def test_an_averaged_model_carries_the_current_rows(options):
    kde, queries = td.KernelDensity("scott").fit(sample()[0]), sample(5)[0]
    net = nn.Sequential(nn.Linear(2, 2), kde)
    average = swa_utils.AveragedModel(net, **options or {})
    for change in (kde.fit, kde.partial_fit, kde.fit):
        before = average.module[1](queries)
        expected = change(sample(30)[0])(queries)
        assert torch.equal(average.module[1](queries), before)
        _by_hand(average, net) if options is None else average.update_parameters(net)
        torch.testing.assert_close(average.module[1](queries), expected)
        assert torch.equal(kde(queries), expected)


class Verbs(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, X):
        verbs = [
            verb for verb in ("forward", "p_value", "predict_proba") if hasattr(self.model, verb)
        ]
        return [getattr(self.model, verb)(X) for verb in verbs]


def _exported(module, example):
    file = io.BytesIO()
    shapes = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(module, (example,), dynamic_shapes=shapes), file)
    return file.getvalue()


def test_an_exported_program_answers_and_differentiates_any_batch(model):
    X, y = sample()
    if hasattr(model.fit(X, y), "partial_fit"):
        model.partial_fit(*sample(10))
    net = Verbs(model)
    program = torch.export.load(io.BytesIO(_exported(net, X[:5]))).module()
    for count in (1, 17):
        queries = sample(count)[0].requires_grad_()
        actual, expected = program(queries), net(queries)
        torch.testing.assert_close(actual, expected, equal_nan=True)
    if expected[0].requires_grad:
        gradients = [
            torch.autograd.grad(
                values[0].exp().square().sum(),
                [queries, *module.parameters()],
                allow_unused=True,
                materialize_grads=True,
            )
            for values, module in ((actual, program), (expected, net))
        ]
        torch.testing.assert_close(*gradients)


def test_an_exported_program_prepares_its_model_once_and_ignores_later_fits(monkeypatch):
    X, loads, load = sample()[0], [], Estimator._load
    monkeypatch.setattr(Estimator, "_load", lambda *a, **k: loads.append(load(*a, **k)))
    for model in (td.HistogramDensity(4, (-9, 12)).fit(X), td.KernelDensity("scott").fit(X)):
        program, expected = torch.export.export(model, (X,)).module(), model(X)
        model.partial_fit(X[:9])
        for _ in range(2):
            torch.testing.assert_close(program(X), expected)
    assert len(loads) == 2


def test_an_exported_program_takes_several_inputs():
    X, y = sample()
    model, batch = td.ConditionalKernelDensity(1.0, 0.5).fit(X, y), {0: torch.export.Dim("batch")}
    program = torch.export.export(model, (X[:5, 0], X[5:10]), dynamic_shapes=(batch, batch))
    torch.testing.assert_close(program.module()(X[:, 0] / 5, X), model(X[:, 0] / 5, X))


def test_an_exported_program_loads_in_a_fresh_process(tmp_path):
    kde = td.KernelDensity(1.0).fit([0.0, 1.0], sample_weight=[1, 3])
    (tmp_path / "kde.pt2").write_bytes(_exported(kde, torch.zeros(3)))
    code = (
        "import sys, torchdensity; assert 'torch' not in sys.modules; import torch;"
        "print(torch.export.load(sys.argv[1]).module()(torch.zeros(7))[0].item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "kde.pt2"])
    assert float(printed) == pytest.approx(-1.268641)


def test_a_subclass_may_register_its_argument_as_a_module():
    class Encoded(td.KernelDensity):
        def __init__(self, encoder):
            super().__init__(1.0)
            self.encoder = encoder

    assert len(list(Encoded(nn.Linear(2, 2)).parameters())) == 2

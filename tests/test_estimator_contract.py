"""What every estimator owes its users, as a Module and as a scikit-learn estimator."""

import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from fixtures.estimators import ESTIMATORS, sample
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchdensity as td


@pytest.fixture(params=ESTIMATORS)
def model(request):
    return clone(ESTIMATORS[request.param])


def answers(model, X):
    """The output of the scikit-learn verb that every estimator of its kind has."""
    verb = next(v for v in ("predict_proba", "score_samples", "predict") if hasattr(model, v))
    return getattr(model, verb)(X)


def assert_same_answers(one, other, X):
    torch.testing.assert_close(one(X), other(X), atol=1e-9, rtol=0)


def test_shapes_and_types(model, dtype):
    X, y = sample(dtype=dtype)
    assert model.fit(X, y.to(dtype)) is model
    flat = model(X)
    assert flat.dtype == dtype
    torch.testing.assert_close(model(X.reshape(4, 30, 2)), flat.unflatten(0, (4, 30)))
    torch.testing.assert_close(model(X[0]), flat[0])
    assert model(X[:0]).shape == flat[:0].shape
    assert model(X.double()).dtype == torch.float64
    assert model(X.half()).dtype == dtype
    assert torch.is_tensor(answers(model, X)) and not answers(model, X).requires_grad
    assert isinstance(answers(model, X.tolist()), np.ndarray)


def test_integers_become_float64(model):
    X, y = sample()
    assert model.fit((X * 3).int(), y)(X.int()).dtype == torch.float64


def test_one_dimensional_data_scores_elementwise(model):
    X, y = sample()
    elementwise = clone(model).fit(X[:, 0], y)(X)
    torch.testing.assert_close(
        elementwise.flatten(), model.fit(X[:, :1], y)(X[..., None]).flatten()
    )
    assert elementwise.shape[:2] == X.shape


def test_fit_copies_and_changes_nothing(model):
    X, y = sample()
    array, state = X.numpy().copy(), torch.get_rng_state()
    before = model.fit(array, y)(X)
    assert (array == X.numpy()).all() and torch.equal(state, torch.get_rng_state())
    array[:] = 0
    torch.testing.assert_close(model(X), before)


def test_read_only_and_reversed_arrays(model):
    X, y = sample()
    array = X.flip(0).numpy()[::-1]
    array.flags.writeable = False
    assert_same_answers(clone(model).fit(array, y), model.fit(X, y), X)


def test_a_failed_fit_leaves_the_old_model_whole(model):
    X, y = sample()
    before = model.fit(X, y)(X)
    for bad in (X * np.nan, X[:0], X[None], [[1j, 2]], [[1, 2], [3]]):
        with pytest.raises((ValueError, TypeError), match="X"):
            model.fit(bad, y)
    torch.testing.assert_close(model(X), before)


def test_misuse_names_the_cause(model):
    X, y = sample()
    with pytest.raises(td.NotFittedError, match="fit"):
        model(X)
    with pytest.raises(ValueError, match="3 features"):
        model.fit(X, y)(torch.zeros(4, 3))
    with pytest.raises(ValueError, match="no parameter"):
        model.set_params(nonsense=1)


def test_copies_and_pickles(model):
    X, y = sample()
    model.fit(X, y)(X)
    assert_same_answers(copy.deepcopy(model), model, X)
    assert_same_answers(pickle.loads(pickle.dumps(model)), model, X)


def test_state_dict_loads_into_an_unfitted_nested_model(model):
    X, y = sample()
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(torch.nn.Identity(), model.fit(X, y)).state_dict(), file)
    fresh = torch.nn.Sequential(torch.nn.Identity(), type(model)())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_answers(fresh, model, X)


def test_an_incomplete_state_changes_nothing(model):
    X, y = sample()
    state = clone(model).fit(X * 2, y).state_dict()
    before = model.fit(X, y)(X)
    del state[list(state)[-1]]
    with pytest.raises(RuntimeError, match="Missing"):
        model.load_state_dict(state)
    torch.testing.assert_close(model(X), before)


def test_follows_to(model):
    X, y = sample(dtype=torch.float32)
    before = model.fit(X, y.float())(X)
    after = model.double()(X)
    assert after.dtype == torch.float64
    torch.testing.assert_close(after.float(), before, atol=2e-3, rtol=1e-3)
    assert all(t.is_meta for t in model.to("meta").__dict__.values() if torch.is_tensor(t))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_devices(model):
    X, y = sample()
    expected = clone(model).fit(X, y)(X)
    for moved in (
        clone(model).cuda().fit(X, y),
        clone(model).fit(X.cuda(), y),
        model.fit(X, y).cuda(),
    ):
        assert moved(X.cuda()).is_cuda
        torch.testing.assert_close(moved(X.cuda()).cpu(), expected, atol=1e-3, rtol=1e-3)
        assert isinstance(answers(moved, X.numpy()), np.ndarray)


def test_fitted_in_inference_mode_still_differentiates(model):
    X, y = sample()
    with torch.inference_mode():
        before = model.fit(X.clone(), y)(X)
    query = X.clone().requires_grad_()
    value = model(query)
    torch.testing.assert_close(value.detach(), before)
    if value.requires_grad:
        assert torch.autograd.grad(value[value.isfinite()].sum(), query)[0].isfinite().all()


def test_columns_match_by_name(model):
    X, y = sample()
    table = pd.DataFrame(X.numpy(), columns=["a", "b"])
    expected = answers(model.fit(table, y), X.numpy())
    assert list(model.feature_names_in_) == ["a", "b"]
    np.testing.assert_allclose(
        answers(model, table.assign(note="text")[["b", "note", "a"]]), expected
    )
    with pytest.raises(ValueError, match="lacks the columns"):
        model(table.rename(columns={"a": "c"}))


def test_in_a_pipeline(model):
    X, y = (values.numpy() for values in sample())
    scaled = StandardScaler().fit_transform(X)
    pipeline = make_pipeline(StandardScaler(), clone(model)).fit(X, y)
    np.testing.assert_allclose(answers(pipeline, X), answers(model.fit(scaled, y), scaled))


@pytest.mark.filterwarnings("ignore")
def test_tracing_is_refused(model):
    X, y = sample()
    model.fit(X, y)
    with pytest.raises(RuntimeError, match="trace would freeze"):
        torch.jit.trace(model, X)


def test_a_stray_cell_is_named(model):
    table = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": pd.array([1, None, 3], dtype="Int64")})
    with pytest.raises(ValueError, match="in row 1"):
        model.fit(table, [0, 1, 0])

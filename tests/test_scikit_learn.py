"""scikit-learn's own checks and conventions, which hold without inheriting from it."""

import pickle

import numpy as np
import pytest
import sklearn
import torch
from fixtures.estimators import KINDS, sample
from sklearn.base import clone
from sklearn.exceptions import NotFittedError, UnsetMetadataPassedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import torchdensity as td

# Each reason is something that the manual promises.
FLAT = {"check_fit1d": "data of shape (N,) is N points in one dimension"}
ONE_QUERY = {"check_fit2d_predict1d": "queries are (..., D), so (D,) is one point"}
REPEATS = "check_sample_weight_equivalence_on_dense_data"
EXPECTED_FAILURES = {
    "HistogramDensity": FLAT,
    "KernelDensity": FLAT,
    "KNeighborsDensity": FLAT,
    "SphericalKernelDensity": {"check_estimators_dtypes": "a row of zeros has no direction"},
    "OutlierDetector": FLAT | ONE_QUERY,
    "KernelRegressor": FLAT | ONE_QUERY,
    "ConditionalKernelDensity": FLAT | ONE_QUERY,
    "MeanShift": FLAT | ONE_QUERY,
    "KernelDensityClassifier": FLAT | ONE_QUERY,
    "KNeighborsClassifier": {
        **FLAT,
        **ONE_QUERY,
        REPEATS: "a weight multiplies a row's vote, and the row is still one neighbour",
        "check_classifiers_train": "a tied vote goes to the nearest neighbour, not the first class",
    },
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_check_estimator(kind):
    results = check_estimator(kind(), on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 35
    assert failed.keys() == EXPECTED_FAILURES[kind.__name__].keys(), failed


@pytest.mark.parametrize("kind", KINDS)
def test_either_not_fitted_error_catches_ours(kind):
    with pytest.raises(NotFittedError) as caught:
        kind()._require_fitted()
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, td.NotFittedError) and isinstance(error, NotFittedError)


def test_weights_are_routed_only_when_requested():
    X, weights = np.array([[0.0], [1.0]]), np.array([1.0, 3.0])
    with pytest.raises(RuntimeError, match="routing"):
        td.KernelDensity().set_fit_request(sample_weight=True)
    with sklearn.config_context(enable_metadata_routing=True):
        model = td.KernelDensity(1.0)
        with pytest.raises(UnsetMetadataPassedError):
            make_pipeline(FunctionTransformer(), model).fit(X, sample_weight=weights)
        with pytest.raises(TypeError, match="nonsense"):
            model.set_fit_request(nonsense=True)
        model = pickle.loads(pickle.dumps(clone(model.set_fit_request(sample_weight="w"))))
        pipeline = make_pipeline(FunctionTransformer(), model).fit(X, w=weights)
        assert pipeline.score(X[:1]) == pytest.approx(-1.268641)


def test_a_search_routes_weights_to_fit_and_score():
    X, y = (values.numpy() for values in sample())
    wrong = np.arange(len(y)) % 3 > 0
    with sklearn.config_context(enable_metadata_routing=True):
        model = td.KNeighborsClassifier().set_fit_request(sample_weight=True)
        search = GridSearchCV(
            model.set_score_request(sample_weight=True), {"n_neighbors": [1, 3]}, cv=2
        )
        search.fit(X, np.where(wrong, 1 - y, y), sample_weight=1.0 * ~wrong)
    assert search.best_score_ > 0.95


def test_code_written_for_scikit_learn_runs():
    X, y = (values.numpy() for values in sample())
    tuning = {"algorithm": "ball_tree", "leaf_size": 20}
    kde = td.KernelDensity(bandwidth=0.5, atol=0, rtol=0, metric="euclidean", **tuning).fit(X)
    np.testing.assert_allclose(kde(X), td.KernelDensity(0.5).fit(X)(X), atol=1e-10)
    for model in (kde, td.HistogramDensity().fit(X)):
        state = torch.get_rng_state()
        assert torch.equal(model.sample(3, random_state=0), model.sample(3, 0))
        assert not torch.equal(model.sample(3, random_state=0), model.sample(3, random_state=1))
        assert model.sample(3, random_state=np.random.RandomState(0)).shape == (3, 2)
        assert torch.equal(state, torch.get_rng_state())
    assert len(td.MeanShift(bandwidth=None, n_jobs=-1).fit(X).cluster_centers_) == 2
    neighbors = td.KNeighborsClassifier(
        n_jobs=-1, metric="minkowski", p=2, metric_params=None, **tuning
    )
    assert GridSearchCV(neighbors, {"leaf_size": [10, 30]}, cv=2).fit(X, y).best_score_ > 0.95


def test_an_argument_that_would_change_the_answer_is_not_ignored():
    with pytest.raises(ValueError, match="SphericalKernelDensity"):
        td.KernelDensity(metric="haversine")
    with pytest.raises(TypeError, match="bandwith"):
        td.KernelDensity(bandwith=1)


def test_an_inner_estimators_arguments_are_reached():
    model = td.MeanShift(td.KernelDensity(1.0)).set_params(bandwidth__bandwidth=2.0)
    assert clone(model).get_params()["bandwidth__bandwidth"] == 2.0
    assert not list(model.children())

"""Mean shift with no settings, judged by known labels."""

import numpy as np
import pytest
import torch
from sklearn import datasets, metrics, preprocessing

import torchdensity as td


@pytest.mark.parametrize("name", ["aggregation", "d31", "r15", "s1"])
def test_auto_finds_the_published_clusters(reference, name):
    table = reference(f"cluster_{name}.csv")
    assert (
        metrics.adjusted_rand_score(table[:, 2], td.MeanShift().fit_predict(table[:, :2])) >= 0.94
    )


@pytest.mark.parametrize("dim", [2, 8, 64])
def test_auto_finds_blobs_in_any_units(dim):
    X, y = datasets.make_blobs(600, dim, centers=4, cluster_std=0.5, random_state=2)
    assert (
        metrics.adjusted_rand_score(y, td.MeanShift().fit_predict(X * np.geomspace(1, 1e4, dim)))
        >= 0.9
    )


@pytest.mark.parametrize(
    ("count", "dim"), [(300, 1), (100, 2), (1000, 2), (60, 4), (500, 6), (300, 20), (200, 384)]
)
def test_auto_gives_one_cluster_for_one_blob(count, dim):
    assert len(td.MeanShift().fit(torch.randn(count, dim)).cluster_centers_) == 1


@pytest.mark.parametrize("kernel", ["gaussian", "flat"])
def test_auto_on_six_points(kernel):
    model = td.MeanShift(kernel=kernel).fit([0, 1, 2, 10, 11, 12])
    assert model.bandwidth_ > 0
    assert sorted(model.cluster_centers_.flatten()) == pytest.approx([1, 11], abs=0.1)


def test_a_long_thin_blob_is_one_cluster():
    X = torch.randn(600, 5) * torch.logspace(0, -3, 5) @ torch.linalg.qr(torch.randn(5, 5)).Q
    assert len(td.MeanShift().fit(X).cluster_centers_) == 1


@pytest.mark.parametrize("kernel", ["flat", "biweight"])
def test_compact_kernels_find_blobs_in_many_dimensions(kernel):
    X, y = datasets.make_blobs(200, 30, centers=4, random_state=0)
    assert metrics.adjusted_rand_score(y, td.MeanShift(None, kernel, n_jobs=2).fit_predict(X)) == 1


@pytest.mark.parametrize(
    ("rows", "counts"),
    [
        (255 * np.eye(3), [300] * 3),
        (np.eye(6)[:3], [900, 40, 7]),
        ([[0.0], [1]], [50, 20]),
        ([[2.0]], [9]),
    ],
)
def test_a_few_repeated_rows_are_each_a_cluster(rows, counts):
    labels = td.MeanShift().fit_predict(np.repeat(rows, counts, 0))
    assert np.bincount(labels).tolist() == counts


@pytest.mark.parametrize("dim", [1, 2, 4])
def test_a_rounded_blob_is_one_cluster(dim):
    assert len(td.MeanShift().fit(torch.randn(1500, dim).round()).cluster_centers_) == 1


def test_a_stray_neither_squashes_its_column_nor_is_a_cluster():
    X, y = datasets.make_blobs(300, centers=[[0] * 5, [10, 0, 0, 0, 0]], random_state=0)
    X[0, 0] = 9999
    model = td.MeanShift().fit(X)
    assert len(model.cluster_centers_) == 2
    assert metrics.adjusted_rand_score(y[1:], model.labels_[1:]) == 1


def test_weights_equal_repeats_in_any_unit():
    X, _ = datasets.make_blobs(120, 6, centers=3, cluster_std=2, random_state=0)
    counts = np.arange(120) % 4
    repeated = td.MeanShift().fit(X.repeat(counts, 0))
    weighted = td.MeanShift().fit(X, sample_weight=counts * 1e-9)
    np.testing.assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_, atol=1e-5)


# The bars are 1.2 times the adjusted Rand index of scikit-learn's HDBSCAN(), or for pen digits, 1.
def test_wine():
    X, y = datasets.load_wine(return_X_y=True)
    labels = td.MeanShift().fit_predict(preprocessing.scale(X))
    assert metrics.adjusted_rand_score(y, labels) > 1.2 * 0.35


def test_pen_digits(reference):
    table = reference("pendigits_test.csv")[:1500].astype("f4")
    assert (
        metrics.adjusted_rand_score(table[:, -1], td.MeanShift().fit_predict(table[:, :-1])) > 0.61
    )


@pytest.mark.parametrize("spherical", [False, True])
def test_sentence_embeddings(reference_path, spherical):
    intents = np.load(reference_path("intents.npz"))
    labels = td.MeanShift(spherical=spherical).fit_predict(intents["train"][:1000])
    assert metrics.adjusted_rand_score(intents["train_label"][:1000], labels) > 1.2 * 0.30


@pytest.mark.parametrize(("groups", "dim"), [(5, 4), (3, 20)])
def test_clusters_along_one_column_among_noise(groups, dim):
    X, y = torch.randn(300, dim), torch.arange(300) % groups
    X[:, 0] += 10 * y
    assert metrics.adjusted_rand_score(y, td.MeanShift().fit_predict(X)) > 0.99

"""Mean shift: true modes, agreement with scikit-learn and R, and the automatic bandwidth."""

import math

import numpy as np
import pytest
import torch
from brute_force import clusters, log_density, random_bandwidth, wide
from sklearn import cluster, datasets, metrics

import torchdensity as td
from torchdensity.functional import mean_shift


def brute_force_step(points, data, bandwidth, weights=None):
    """The Gaussian step is H times the gradient of the log density."""
    points, bandwidth = wide(points).requires_grad_(), wide(bandwidth)
    (gradient,) = torch.autograd.grad(
        log_density(points, data, bandwidth, weights=weights)[0].sum(), points
    )
    return points.detach() + (
        gradient @ bandwidth if bandwidth.ndim == 2 else gradient * bandwidth**2
    )


@pytest.mark.parametrize("kind", ["scalar", "diagonal", "full"])
def test_steps_equal_brute_force(backend, dtype, kind):
    data, weights = clusters(150, 3, dtype), torch.rand(150, dtype=dtype)
    bandwidth, expected = random_bandwidth(kind, 3, 1.0), data[:20]
    for _ in range(3):
        expected = brute_force_step(expected, data, bandwidth, weights)
    actual = mean_shift(data[:20], data, bandwidth, weights=weights, steps=3)
    torch.testing.assert_close(
        wide(actual), expected, atol=1e-4 if dtype == torch.float32 else 1e-9, rtol=0
    )


@pytest.mark.parametrize("kernel", ["gaussian", "triweight"])
def test_the_functional_form_is_batched_and_differentiable(kernel):
    def shifted(seeds, data, bandwidth, weights):
        return mean_shift(
            seeds, data, bandwidth + 1, kernel, weights, steps=2, bandwidth_type="scalar"
        )

    inputs = [
        torch.rand(s, dtype=torch.float64, requires_grad=True)
        for s in ((3, 2), (2, 6, 2), (2,), (6,))
    ]
    torch.testing.assert_close(
        shifted(*inputs), torch.func.vmap(shifted, (None, 0, 0, None))(*inputs)
    )
    assert torch.autograd.gradcheck(shifted, inputs)
    assert torch.autograd.gradgradcheck(shifted, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cluster_all": False},
        {"bin_seeding": True},
        {"bin_seeding": True, "min_bin_freq": 6},
        {"seeds": [[0, 0], [3, 3], [99, 99]]},
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_the_flat_window_equals_scikit_learn(backend, options, seed):
    X, _ = datasets.make_blobs(150, centers=[[0, 0], [3, 3], [7, 0]], random_state=seed)
    ours = td.MeanShift(1.1, "flat", "nearest", **options).fit(torch.tensor(X))
    theirs = cluster.MeanShift(bandwidth=1.1, **options).fit(X)
    np.testing.assert_allclose(ours.cluster_centers_.cpu(), theirs.cluster_centers_, atol=1e-9)
    np.testing.assert_array_equal(ours.labels_.cpu(), theirs.labels_)


def test_equals_r_kms(reference):
    expected = reference("r_reference.json")["ks_faithful"]["kms_mean_shift"]
    model = td.MeanShift(expected["H"]).fit(reference("faithful.csv"))
    np.testing.assert_allclose(model.cluster_centers_, expected["modes"], rtol=1e-6)
    assert np.bincount(model.labels_).tolist() == expected["sizes"]


def test_a_point_belongs_to_the_mode_it_climbs_to(backend):
    values, counts = torch.tensor([0, 0.8, 1.6, 2.4, 3.2, 5]), torch.tensor([40, 20, 10, 5, 2, 10])
    for data, weights in ((values.repeat_interleave(counts), None), (values, counts)):
        model = td.MeanShift(0.5).fit(data, sample_weight=weights)
        assert model.cluster_centers_.flatten().tolist() == pytest.approx([0.152, 4.999], abs=1e-3)
        assert model.predict([3.2, 4.5]).tolist() == [0, 1]
    assert td.MeanShift(0.5, assign="nearest").fit(values, sample_weight=counts).predict([3.2]) == 1


@pytest.mark.parametrize("kernel", ["gaussian", "logistic", "biweight", "cosine"])
def test_modes_are_true_maxima(kernel):
    data = clusters(300, 2, torch.float64, apart=3)
    width = {"gaussian": 0.35, "logistic": 0.2}.get(kernel, 1.0)
    for mode in td.MeanShift(width, kernel).fit(data).cluster_centers_:

        def height(point):
            return log_density(point[None] + 1e-9, data, width, kernel)[0][0]

        assert torch.func.grad(height)(mode).norm() < 1e-5
        assert torch.linalg.eigvalsh(torch.func.hessian(height)(mode)).max() < 0


def test_a_seed_on_a_saddle_is_not_a_mode():
    model = td.MeanShift(1.0).fit(
        [[-3, 0]] * 20 + [[3, 0]] * 20 + [[0, 0]], sample_weight=[1] * 40 + [0.01]
    )
    assert sorted(model.cluster_centers_[:, 0].round().tolist()) == [-3, 3]


@pytest.mark.parametrize("shape", ["line", "ring"])
def test_a_level_ridge_is_one_cluster(dtype, shape):
    t = torch.arange(400, dtype=dtype) * (2 * math.pi / 400)
    data = torch.stack([5 * t, 0 * t] if shape == "line" else [5 * t.cos(), 5 * t.sin()], 1)
    assert len(td.MeanShift(0.5).fit(data).cluster_centers_) == 1


def test_seeds_that_run_out_of_steps_are_reported_and_are_not_modes():
    with pytest.warns(td.ConvergenceWarning, match="2 seeds"):
        model = td.MeanShift(1.0, max_iter=2).fit([0, 1.9, 50])
    assert not model.converged_ and model.n_iter_ == 2
    assert model.cluster_centers_.flatten().tolist() == pytest.approx([50])


@pytest.mark.parametrize("name", ["aggregation", "d31", "r15", "s1"])
def test_auto_finds_the_published_clusters(reference, name):
    table = reference(f"cluster_{name}.csv")
    assert metrics.adjusted_rand_score(table[:, 2], td.MeanShift().fit_predict(table[:, :2])) >= 0.9


@pytest.mark.parametrize("dim", [2, 8, 64])
def test_auto_finds_blobs_in_any_units(dim):
    X, y = datasets.make_blobs(600, dim, centers=4, cluster_std=0.5, random_state=2)
    assert (
        metrics.adjusted_rand_score(y, td.MeanShift().fit_predict(X * np.geomspace(1, 1e4, dim)))
        >= 0.9
    )


@pytest.mark.parametrize(("count", "dim"), [(300, 1), (100, 2), (1000, 2), (500, 6)])
def test_auto_gives_one_cluster_for_one_blob(count, dim):
    assert len(td.MeanShift().fit(torch.randn(count, dim)).cluster_centers_) == 1


@pytest.mark.parametrize("kernel", ["gaussian", "flat"])
def test_auto_on_six_points(kernel):
    model = td.MeanShift(kernel=kernel).fit([0, 1, 2, 10, 11, 12])
    assert model.bandwidth_ > 0
    assert sorted(model.cluster_centers_.flatten()) == pytest.approx([1, 11], abs=0.1)


def test_bin_seeding_works_in_many_dimensions():
    X, y = datasets.make_blobs(500, 200, centers=3, cluster_std=0.02, random_state=0)
    assert (
        metrics.adjusted_rand_score(y, td.MeanShift(1.0, "flat", bin_seeding=True).fit_predict(X))
        == 1
    )


def test_cells_label_a_crowd_as_single_climbs_do(monkeypatch):
    data = clusters(6000, 2, groups=8, apart=3)
    expected = td.MeanShift(0.5).fit(data)
    monkeypatch.setattr("torchdensity.modes.search._CELLS_FROM_POINTS", 0)
    assert torch.equal(td.MeanShift(0.5).fit(data).labels_, expected.labels_)


def test_takes_a_kernel_densitys_bandwidth_and_crosses_its_seam():
    angles = torch.cat([torch.randn(200) * 8, 180 + torch.randn(100) * 8]) % 360
    kde = td.KernelDensity(10.0, period=360).fit(angles)
    model = td.MeanShift(kde).fit(angles)
    assert model.bandwidth_ == 10 and model.labels_.tolist() == [0] * 200 + [1] * 100
    assert abs((model.cluster_centers_[0] + 180) % 360 - 180) < 2


def test_a_mode_can_sit_on_a_bound():
    model = td.MeanShift(0.5, bounds=(0, None)).fit([0.1, 0.2, 0.4])
    assert model.cluster_centers_.flatten().tolist() == pytest.approx([0], abs=1e-5)


def test_sweep_and_trajectories(capsys):
    data = torch.tensor([0.0, 1, 10, 11])
    assert [len(modes) for modes in td.MeanShift().sweep(data, [2.0, 0.1, 20.0])] == [2, 4, 1]
    path = td.MeanShift(2.0, progress=True).fit(data).trajectories([4.0])
    assert "mean shift" in capsys.readouterr().err
    torch.testing.assert_close(
        path[1:, 0], brute_force_step(path[:-1, 0], data[:, None], 2.0), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("kernel", ["tophat", "parzen", "linear", "exponential"])
def test_kernels_with_no_gradient_name_an_alternative(kernel):
    with pytest.raises(ValueError, match="use '"):
        td.MeanShift(1.0, kernel).fit([0, 1])

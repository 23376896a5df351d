"""Mean shift: true modes, agreement with scikit-learn and R, shared paths and the sphere."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from brute_force import clusters, log_density, random_bandwidth, wide
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import cluster, datasets, metrics
from stand_in import stand_in

import torchdensity as td
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.bandwidth import Bandwidth
from torchdensity.functional import mean_shift
from torchdensity.modes.climbing import climb
from torchdensity.modes.landscape import Landscape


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


@pytest.mark.parametrize("kernel", ["gaussian", "flat", "biweight", "triweight", "logistic"])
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


@pytest.mark.parametrize("kind", ["diagonal", "full"])
def test_steps_and_gradients_hold_for_distant_clusters(kind):
    data = torch.randn(40, 2) + 300 * (torch.arange(40) % 2)[:, None]
    bandwidth, results = random_bandwidth(kind, 2, 1.0), []
    for dtype in (torch.float32, torch.float64):
        given = data.to(dtype, copy=True).requires_grad_()
        moved = mean_shift(given, given, bandwidth, steps=1)
        results.append(torch.autograd.grad(moved[:, 0].sum(), given)[0].double())
        assert (wide(moved) - brute_force_step(data, data, bandwidth)).abs().max() < 1e-4
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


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


def test_bin_seeding_works_in_many_dimensions():
    X, y = datasets.make_blobs(500, 200, centers=3, cluster_std=0.02, random_state=0)
    assert (
        metrics.adjusted_rand_score(y, td.MeanShift(1.0, "flat", bin_seeding=True).fit_predict(X))
        == 1
    )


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


def test_masked_rows_move_nothing_and_get_no_gradient():
    data, seeds = torch.randn(3, 9, 2, dtype=torch.float64), torch.randn(3, 4, 2).double()
    mask = torch.arange(9) < torch.tensor([[9], [5], [0]])
    query_mask = torch.arange(4) < torch.tensor([[2], [4], [3]])
    padded = [
        v.masked_fill(~m[..., None], math.nan).requires_grad_()
        for v, m in ((seeds, query_mask), (data, mask))
    ]
    moved = mean_shift(*padded, 0.8, steps=1, mask=mask, query_mask=query_mask)
    expected = torch.zeros_like(seeds)
    expected[0, :2] = brute_force_step(seeds[0, :2], data[0], 0.8)
    expected[1], expected[2, :3] = brute_force_step(seeds[1], data[1, :5], 0.8), seeds[2, :3]
    torch.testing.assert_close(moved, expected)
    for gradient, real in zip(
        torch.autograd.grad(moved.sum(), padded), (query_mask, mask), strict=True
    ):
        assert gradient.isfinite().all() and not gradient[~real].any()


@settings(max_examples=12)
@given(st.integers(0, 99), st.integers(1, 4), st.sampled_from(["gaussian", "flat"]), st.booleans())
def test_whole_climbs_equal_climbs_by_steps(seed, dim, kernel, spherical):
    torch.manual_seed(seed)
    data, weights = clusters(70, dim + spherical, torch.float64, apart=3), torch.rand(70) + 0.1
    model = td.MeanShift(
        (0.2 if spherical else 0.8) * (1 + (kernel == "flat")), kernel, spherical=spherical
    )
    found = []
    for name in ("torch", "numba"):
        with td.use_backend(name):
            found.append(
                (model.fit_predict(data, None, weights), model.cluster_centers_, model.n_iter_)
            )
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("dim", "width"), [(1, 0.15), (2, 0.3), (5, 0.7), (40, 2.5)])
def test_shared_paths_give_the_labels_of_a_full_climb(dim, width):
    data = clusters(4000, dim, groups=8, apart=2.5)
    queries = []
    models = [td.MeanShift(width, share_paths=share) for share in (False, True)]
    for model in models:
        with td.record_passes() as passes:
            model.fit(data)
        queries.append(sum(each.queries for each in passes if each.points == len(data)))
    full, shared = models
    torch.testing.assert_close(shared.cluster_centers_, full.cluster_centers_, atol=1e-3, rtol=0)
    assert (shared.labels_ == full.labels_).float().mean() >= 0.999
    assert queries[1] < 0.7 * queries[0]
    assert torch.equal(shared.predict(data), shared.labels_)


def test_shared_paths_report_seeds_that_run_out_of_steps():
    with pytest.warns(td.ConvergenceWarning):
        model = td.MeanShift(0.5, max_iter=3).fit(
            torch.cat([torch.randn(2500), torch.ones(1) * 50])
        )
    assert model.n_iter_ == 3 and model.n_unconverged_ > 2000


def test_small_modes_join_a_cluster_or_none():
    X = np.concatenate([np.linspace(0, 1, 20), [4, 4.1], np.linspace(10, 11, 9), [14]])
    assert len(td.MeanShift(0.5).fit(X).cluster_centers_) == 4
    joined = td.MeanShift(0.5, min_cluster_size=3).fit(X)
    assert joined.labels_.tolist() == [0] * 22 + [1] * 10
    assert joined.cluster_centers_.flatten() == pytest.approx([0.5, 10.5], abs=1e-4)
    assert joined.predict([4.2, 13.5]).tolist() == [0, 1]
    left_out = td.MeanShift(0.5, cluster_all=False, min_cluster_size=2).fit(X)
    assert left_out.predict([0.5, 10.5, 4, 14]).tolist() == [0, 1, 2, -1]
    assert not td.MeanShift(0.5, min_cluster_size=99).fit_predict(X).any()
    assert (td.MeanShift(0.5, cluster_all=False, min_cluster_size=99).fit_predict(X) == -1).all()


def test_chance_modes_merge_and_real_valleys_stay():
    X, y = datasets.make_blobs(900, centers=[[0, 0], [6, 0]], random_state=0)
    assert len(td.MeanShift(0.2).fit(X).cluster_centers_) > 20
    labels = td.MeanShift(0.2, min_cluster_size=8, merge_shallow=True).fit_predict(X)
    assert labels.max() == 1 and metrics.adjusted_rand_score(y, labels) > 0.95


@pytest.mark.parametrize("dim", [3, 30])
def test_modes_on_the_sphere_are_its_densitys_maxima(backend, dim):
    data = torch.eye(dim)[torch.arange(60) % 3] + torch.randn(60, dim) * 0.2 / dim**0.5
    model = td.MeanShift(0.3, spherical=True).fit(data.double() * (torch.rand(60, 1) + 0.1))
    assert metrics.adjusted_rand_score(np.arange(60) % 3, model.labels_.cpu()) == 1
    unit, modes = torch.nn.functional.normalize(data.double()), model.cluster_centers_
    pull = (modes @ unit.T / 0.3**2).softmax(1) @ unit
    torch.testing.assert_close(torch.nn.functional.normalize(pull), modes, atol=1e-6, rtol=0)


@pytest.mark.parametrize("bandwidth", ["auto", "200 km", td.SphericalKernelDensity(0.03, True)])
def test_places_cluster_across_the_date_line_and_the_pole(bandwidth):
    noise = np.random.default_rng(0).normal(size=(150, 2))
    fiji = np.column_stack([noise[:90, 0] - 17, (noise[:90, 1] + 360) % 360 - 180])
    pole = np.column_stack([90 - np.hypot(*noise[90:].T), np.degrees(np.arctan2(*noise[90:].T))])
    model = td.MeanShift(bandwidth, degrees=True).fit(np.concatenate([fiji, pole]))
    assert model.labels_.tolist() == [0] * 90 + [1] * 60
    (south, east), (north, _) = model.cluster_centers_
    assert [south, abs(east), north] == pytest.approx([-17, 180, 90], abs=0.6)
    assert model.trajectories([[-15.0, 178]])[-1, 0, 0] == pytest.approx(south, abs=0.01)


def test_an_angle_in_the_wrong_unit_is_refused():
    with pytest.raises(ValueError, match="radians"):
        td.MeanShift(500, degrees=True).fit([[0.0, 0.0]])


@pytest.mark.parametrize(
    "options", [{}, {"adaptive": True}, {"bandwidth_type": "local"}, {"warp": True},
                {"bandwidth_type": "full", "bounds": [(-9, None), None]}],
)  # fmt: skip
def test_any_density_lends_its_typical_bandwidth(options):
    X, y = datasets.make_blobs(200, centers=[[0, 0], [12, 12]], random_state=0)
    kde = td.KernelDensity(**options).fit(X)
    model = td.MeanShift(kde, min_cluster_size=10, merge_shallow=True).fit(X)
    lent = kde.bandwidth_.diagonal().sqrt() if "bounds" in options else kde.bandwidth_
    torch.testing.assert_close(model.bandwidth_, lent)
    assert metrics.adjusted_rand_score(y, model.labels_) == 1


def test_a_lent_bandwidth_follows_the_columns_names():
    table = pd.DataFrame({"a": [0.0, 1, 2], "b": [0.0, 10, 20]})
    model = td.MeanShift(td.KernelDensity([1, 10], period=[7, None]).fit(table)).fit(
        table[["b", "a"]]
    )
    assert model.bandwidth_.tolist() == [10, 1] and model.period_ == [None, 7]


def test_exports_with_any_number_of_queries():
    model = td.MeanShift(1.0).fit(torch.tensor([[0.0, 0], [0, 1], [9, 9]]))
    rows = {"X": {0: torch.export.Dim("rows")}}
    program = torch.export.export(model, (torch.randn(4, 2),), dynamic_shapes=rows).module()
    expected = torch.tensor([[0, 0.5], [9, 9], [0, 0.5]])
    torch.testing.assert_close(program(torch.tensor([[1.0, 1], [8, 8], [0, 3]])), expected)


def test_a_device_takes_few_launches_a_step_and_is_read_once_in_eight():
    with stand_in("xpu") as mode:
        data = (torch.arange(60.0)[:, None].sqrt() * 20).to(mode.device)
        landscape = Landscape(data, Bandwidth.of(data.new_ones(()) * 8), GAUSSIAN)
        with mode.counting() as costs:
            assert climb(landscape, data, 48).iterations == 48
    launches, stalls = (
        sum("modes/" in cost for cost in kind) for kind in (costs.launches, costs.stalls)
    )
    # The kernel sum's own launches come on top.
    assert launches <= 6 * 48 and stalls < 48 / 8

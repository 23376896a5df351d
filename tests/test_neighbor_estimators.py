"""The neighbour density and classifier."""

import math
import sys

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn import neighbors

import torchdensity as td


def density(data, k, **options):
    return td.KNeighborsDensity(k, **options).fit(data)


def test_formula(backend):
    assert density(torch.tensor([0.0, 1, 3, 7]), 2)(1.5).item() == pytest.approx(math.log(1 / 6))


def test_ball_volume_in_many_dimensions(backend):
    data = torch.eye(512)[:2]
    assert density(data, 2)(torch.zeros(512)).item() == pytest.approx(874.206428, rel=1e-6)


def test_a_ball_of_radius_zero_grows(backend):
    model = density(torch.tensor([2.0, 2, 2, 7]), 2)
    assert model(2).item() == pytest.approx(math.log(4 / 40))
    assert model.loo_log_prob().exp().tolist() == pytest.approx([3 / 30] * 3 + [2 / 30])
    crowded = density(torch.tensor([2.0] * 40 + [1, 3, 3, 9]), 2)
    assert crowded([2, 2], exclude=[40, 43]).exp().tolist() == pytest.approx([42 / 86, 43 / 86])
    with pytest.raises(ValueError, match="equal"):
        density([3, 3, 3], 2)


def test_leave_one_out_equals_refitting():
    data = np.random.default_rng(0).normal(size=(30, 2))
    expected = [density(np.delete(data, i, 0), 3).score(data[i]) for i in range(30)]
    np.testing.assert_allclose(density(data, 3).loo_log_prob(), expected)


@pytest.mark.parametrize("dim", [2, 3, 768])
@pytest.mark.parametrize("angle", [0.3, 1.57, 2.5])
def test_cosine_uses_the_area_of_a_cap(dim, angle):
    data = np.zeros((2, dim))
    data[0, 0], data[1, :2] = 5, (math.cos(angle), math.sin(angle))
    sphere = math.log(2) + dim / 2 * math.log(math.pi) - math.lgamma(dim / 2)
    nodes, weights = special.roots_legendre(2000)
    log_ring = (dim - 2) * np.log(np.sin((nodes + 1) * angle / 2))
    share = special.logsumexp(log_ring, b=weights * angle / 2) - special.betaln(0.5, (dim - 1) / 2)
    assert density(data, 2, metric="cosine").score(data[0]) == pytest.approx(
        -sphere - share, abs=1e-8
    )


def blobs(count=300, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    return random.normal(size=(count, 4)) + labels[:, None], labels


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_equals_scikit_learn(backend, weights, metric):
    (X, y), (query, _) = blobs(), blobs(60, 1)
    ours = td.KNeighborsClassifier(7, weights, metric=metric).fit(torch.tensor(X), y)
    theirs = neighbors.KNeighborsClassifier(7, weights=weights, metric=metric).fit(X, y)
    expected = theirs.predict_proba(query)
    np.testing.assert_allclose(ours.predict_proba(query), expected, atol=1e-10)
    clear = (expected == expected.max(1, keepdims=True)).sum(1) == 1
    assert (ours.predict(query) == theirs.predict(query))[clear].all()


@pytest.mark.parametrize(
    "labels",
    [
        [1, 0],
        [0, 1],
        ["b", "a"],
        [True, False],
        [2.0, -1.0],
        [b"\xff", b"a"],
        np.array(["2021", "2020"], "M8[D]"),
    ],
)
def test_a_tied_vote_goes_to_the_nearer_whatever_the_labels(labels):
    model = td.KNeighborsClassifier(2).fit([0, 3], labels)
    loaded = td.KNeighborsClassifier()
    loaded.load_state_dict(model.state_dict())
    assert model.predict_proba([1]).tolist() == [[0.5, 0.5]]
    assert model.predict([1])[0] == loaded.predict([1])[0] == labels[0]


def test_exact_matches_take_the_vote():
    model = td.KNeighborsClassifier(4, "distance").fit([0, 0, 1e-9, 1e-9], [0, 1, 2, 2])
    assert model.predict_proba([0]).tolist() == [[0.5, 0.5, 0]]


def test_sample_weights_scale_votes_and_zero_removes_a_row():
    model = td.KNeighborsClassifier(2).fit([0, 0.1, 1, 2], [0, 2, 1, 0], sample_weight=[1, 0, 3, 1])
    np.testing.assert_allclose(model.predict_proba([0.1]), [[0.25, 0.75, 0]])
    assert model.kneighbors([0.1, 0.1], exclude=[0, 1])[1].tolist() == [[2, 3], [0, 2]]
    assert model.kneighbors()[1].sort().values.tolist() == [[2, 3], [0, 3], [0, 2]]


def test_bayes_rule_links_densities_priors_and_posteriors():
    (X, y), (query, _) = blobs(), blobs(20, 1)
    model = td.KNeighborsClassifier(9).fit(X, y)
    np.testing.assert_allclose(model.priors_, np.bincount(y) / 300)
    joint = model.class_log_prob(query).exp() * model.priors_
    np.testing.assert_allclose(joint.sum(1).log(), density(X, 9).score_samples(query))
    joint = model.class_log_prob(query).exp() * torch.tensor([1, 5, 2])
    np.testing.assert_allclose(
        model.set_params(priors=[1, 5, 2]).predict_proba(query), joint / joint.sum(1, keepdim=True)
    )


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_loo_errors_equal_refitting(weights):
    X, y = blobs(40)
    with td.record_passes() as passes:
        errors = td.KNeighborsClassifier(weights=weights).fit(X, y).loo_errors(4)
    assert len(passes) == 1
    for k in range(1, 5):
        models = (
            td.KNeighborsClassifier(k, weights).fit(np.delete(X, i, 0), np.delete(y, i))
            for i in range(40)
        )
        assert errors[k - 1] == pytest.approx(
            np.mean([m.predict(X[i]) != y[i] for i, m in enumerate(models)])
        )


def test_oil_flow(reference):
    table = reference("oil_flow_train.csv")
    errors = td.KNeighborsClassifier().fit(table[:, :-1], table[:, -1]).loo_errors(31) * 1000
    assert errors[[0, 30]].tolist() == pytest.approx([2, 29])


def test_pendigits(reference):
    train, test = reference("pendigits_train.csv"), reference("pendigits_test.csv")
    model = td.KNeighborsClassifier(1).fit(train[:, :-1].astype("f"), train[:, -1])
    assert (model.predict(test[:, :-1].astype("f")) != test[:, -1]).sum() == 79


def test_one_neighbour_is_within_twice_the_bayes_error():
    labels = torch.randint(2, (40_000,))
    X, bayes = torch.randn(40_000, 2) + labels[:, None] * torch.tensor([2.0, 0]), stats.norm.cdf(-1)
    model = td.KNeighborsClassifier(1).fit(X[:20_000], labels[:20_000])
    assert bayes < 1 - model.score(X[20_000:], labels[20_000:]) < 2 * bayes * (1 - bayes)


@pytest.mark.parametrize("model", [td.KNeighborsClassifier(1), td.KernelDensityClassifier(1.0)])
def test_classifiers_refuse_bad_input(model):
    for labels in ([0, math.nan], [0], None, ["a", None], [1, "1"]):
        with pytest.raises((ValueError, TypeError), match="y"):
            model.fit([0, 1], labels)
    with pytest.raises(ValueError, match="row 1"):
        model.fit([0, 1], [0, 1]).predict([0, math.nan])
    for priors in ([1], [1, -1], {0: 1, 2: 1}):
        with pytest.raises(ValueError, match="priors"):
            type(model)(1, priors=priors).fit([0, 1], [0, 1])


def test_kernel_classifier_is_bayes_rule_over_scipy(backend):
    (X, y), (query, _) = blobs(150), blobs(20, 1)
    model = td.KernelDensityClassifier("scott", priors=[1, 2, 1], bandwidth_type="full").fit(
        torch.tensor(X), y
    )
    joint = np.stack([stats.gaussian_kde(X[y == c].T)(query.T) for c in range(3)], 1) * [1, 2, 1]
    np.testing.assert_allclose(
        model.predict_proba(query), joint / joint.sum(1, keepdims=True), atol=1e-9
    )
    assert torch.autograd.gradcheck(
        model, torch.tensor(query[:2], requires_grad=True), fast_mode=True
    )


def test_outside_every_support_the_prior_stands():
    model = td.KernelDensityClassifier(1.0, kernel="epanechnikov").fit([0, 0.5, 5], [0, 0, 1])
    query = torch.tensor([50.0, 0.2], requires_grad=True)
    posterior = model(query).exp()
    np.testing.assert_allclose(posterior.detach(), [[2 / 3, 1 / 3], [1, 0]])
    assert torch.autograd.grad(posterior[:, 0].sum(), query)[0].tolist() == [0, 0]


def test_a_class_of_one_row_borrows_a_bandwidth():
    assert td.KernelDensityClassifier().fit([0, 1, 2, 9], [0, 0, 0, 1]).predict(
        [1, 9]
    ).tolist() == [0, 1]


def test_multiples_of_a_vector_are_one_direction(dtype):
    def scores(multiples):
        rows = torch.tensor(multiples)[:, None].to(dtype) * torch.tensor([1.1, 2.3, 3.7]).to(dtype)
        data = torch.cat([rows, torch.eye(3, dtype=dtype)[:2]])
        return td.KNeighborsDensity(2, "cosine").fit(data).loo_log_prob()

    torch.testing.assert_close(scores([1, 3, 0.1, 7])[:4], scores([1.0] * 4)[:4])


@pytest.mark.parametrize(
    ("options", "area", "volume"),
    [
        ({"metric": "manhattan"}, 2, 4 / 3),
        ({"metric": "chebyshev"}, 4, 8),
        ({"p": 2}, math.pi, 4 * math.pi / 3),
        # The squircle x^4 + y^4 = 1, and its solid.
        ({"p": 4}, 3.708149354602744, 6.481987351786),
    ],
)
def test_each_norm_has_its_own_ball(options, area, volume):
    for dim, size in ((2, area), (3, volume)):
        model = density(3 * np.eye(dim), 2, **options)
        assert model.score(np.zeros(dim)) == pytest.approx(math.log(2 / (dim * size * 3**dim)))


@pytest.mark.parametrize(
    "options",
    [
        {"p": 1, "algorithm": "ball_tree", "leaf_size": 10, "n_jobs": -1, "weights": None},
        {"metric": "euclidean", "p": 1, "metric_params": None},
        {"metric": "minkowski", "p": 3, "weights": lambda d: np.exp(-d)},
        {"metric": "chebyshev", "weights": "distance"},
    ],
)
def test_takes_scikit_learns_arguments(options):
    (X, y), (query, _) = blobs(), blobs(60, 1)
    ours = td.KNeighborsClassifier(**options).fit(X, y)
    theirs = neighbors.KNeighborsClassifier(**options).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(query), theirs.predict_proba(query), atol=1e-10)
    rows = [model.kneighbors(query, 3, return_distance=False) for model in (ours, theirs)]
    np.testing.assert_array_equal(*rows)


@pytest.mark.parametrize("query", [None, blobs(20, 1)[0]], ids=["own rows", "queries"])
def test_graphs_and_radii_equal_scikit_learns(query):
    X, _ = blobs()
    ours, theirs = density(X, 4), neighbors.NearestNeighbors(n_neighbors=4).fit(X)
    for mode in ("connectivity", "distance"):
        expected = theirs.kneighbors_graph(query, mode=mode).toarray()
        np.testing.assert_allclose(ours.kneighbors_graph(query, mode=mode).toarray(), expected)
    if query is not None:
        graph = ours.kneighbors_graph(torch.tensor(query), mode="distance")
        np.testing.assert_allclose(graph.to_dense(), expected)
    results = (model.radius_neighbors(query, 1.1, sort_results=True) for model in (ours, theirs))
    for got, expected in zip(*results, strict=True):
        assert list(map(len, got)) == list(map(len, expected))
        np.testing.assert_allclose(np.concatenate(got), np.concatenate(expected))


@pytest.mark.parametrize("max_rows", [None, 25, 70])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_bank_grows_into_the_model_of_its_newest_rows(max_rows, weighted):
    (X, y), (query, _) = blobs(200), blobs(20, 1)
    y = np.array(["c", "b", "a"])[np.minimum(y, np.arange(200) // 50)]
    weights = np.arange(200.0) % 4 if weighted else np.ones(200)
    bank = td.KNeighborsDensity(3, max_rows=max_rows)
    voter = td.KNeighborsClassifier(3, max_rows=max_rows)
    for part in np.split(np.arange(200), [20, 21, 60, 160, 170]):
        bank.partial_fit(X[part])
        voter.partial_fit(X[part], y[part], sample_weight=weights[part] if weighted else None)
        newest = np.arange(part[-1] + 1)[-(max_rows or 200) :]
        np.testing.assert_allclose(bank.score_samples(query), density(X[newest], 3)(query))
        real = np.flatnonzero(weights[: part[-1] + 1])
        rows = np.arange(real[-max_rows] if len(real) >= (max_rows or 999) else 0, part[-1] + 1)
        whole = td.KNeighborsClassifier(3).fit(X[rows], y[rows], weights[rows])
        assert (voter.predict(query) == whole.predict(query)).all()
        assert (voter.kneighbors(query)[1] == whole.kneighbors(query)[1]).all()
        present = np.isin(voter.classes_, whole.classes_)
        np.testing.assert_allclose(voter.priors_[present], whole.priors_)


def test_a_failed_partial_fit_leaves_the_bank_whole():
    model = td.KNeighborsClassifier(1).partial_fit([0, 1], [0, 1], classes=[0, 1, 5])
    for X, y in (([2], ["a"]), ([math.nan], [0]), ([2], [0, 1])):
        with pytest.raises((ValueError, TypeError)):
            model.partial_fit(X, y)
    assert model.predict_proba([9]).tolist() == [[0, 1, 0]]


def test_votes_among_many_classes_need_no_column_for_each():
    random = np.random.default_rng(0)
    X = np.sort(random.normal(size=900))
    y = np.arange(900) // 3 + random.integers(2, size=900)
    model = td.KNeighborsClassifier(6, "distance").fit(X, y)
    query = random.normal(size=200)
    assert (model.predict(query) == model.classes_[model.predict_proba(query).argmax(1)]).all()
    left_out = model.classes_[model(X, exclude=np.arange(900)).argmax(1)]
    assert model.loo_errors(6)[-1] == pytest.approx(np.mean(left_out != y))


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_a_sharded_bank_knows_multiples_of_a_vector(tmp_path, monkeypatch):
    from torchdensity.distributed import ShardedNeighbors

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    X = torch.randn(200, 5)
    X[:6] = X[0] * torch.tensor([1, 3, 0.1, 7, 11, 0.3])[:, None]
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        scores = ShardedNeighbors(td.KNeighborsDensity(3, "cosine")).fit(X).score_samples(X[:6])
    finally:
        torch.distributed.destroy_process_group()
    X[:6] = X[0].clone()
    torch.testing.assert_close(scores, density(X, 3, metric="cosine")(X[:6]), atol=1e-4, rtol=0)


def test_one_query_as_a_tensor_once_the_index_is_built(dtype):
    X, query = torch.randn(3000, 3, dtype=dtype), torch.randn(1, 3, dtype=dtype)
    model = td.KNeighborsDensity(4).fit(X)
    model.kneighbors(X[:64])
    expected = (X.double() - query).norm(dim=1)[None].topk(4, largest=False)
    for given in (query, query.double(), query.repeat(1, 2)[:, :3], query.clone().requires_grad_()):
        distances, rows = model.kneighbors(given)
        assert (
            torch.equal(rows, expected.indices) and distances.requires_grad == given.requires_grad
        )
        torch.testing.assert_close(distances.double(), expected.values, atol=1e-6, rtol=0)
    assert model.kneighbors(query * torch.nan)[0].isnan().all()

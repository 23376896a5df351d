"""Entropy, divergence and mutual information, against closed forms."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

from torchdensity.functional import entropy, kl_divergence, mutual_information

NORMAL = math.log(2 * math.pi * math.e) / 2
LOG_2 = math.log(2)


def correlated(count, rho, dim=1):
    x = torch.randn(count, dim)
    return x, rho * x + (1 - rho**2) ** 0.5 * torch.randn(count, dim)


def shared(rho):
    return -math.log(1 - rho**2) / 2


def about(expected, error):
    return pytest.approx(expected, abs=error)


def test_entropy_of_a_batch():
    sample = torch.cat(correlated(5000, 0.9), 1)
    expected = 2 * NORMAL - shared(0.9)
    actual = entropy(torch.stack([sample, sample * 3]))
    assert actual.tolist() == about([expected, expected + 2 * math.log(3)], 0.05)


@pytest.mark.parametrize(
    "law",
    [stats.lognorm(2), stats.cauchy(), stats.uniform(), stats.gamma(0.3), stats.poisson(30)],
    ids=lambda law: law.dist.name,
)
@pytest.mark.parametrize("dim", [1, 3])
def test_entropy_of_awkward_laws(law, dim):
    sample = law.rvs((4000, dim), random_state=0)
    log_density = law.logpmf if sample.dtype.kind == "i" else law.logpdf
    assert entropy(sample).item() == about(-dim * log_density(sample).mean(), 0.05 * dim)


def test_entropy_in_many_nearly_dependent_columns():
    mixing = torch.linalg.qr(torch.randn(20, 20)).Q * torch.logspace(-3, 0, 20)[:, None]
    expected = 20 * NORMAL + mixing.slogdet().logabsdet.item()
    assert entropy(torch.randn(1000, 20) @ mixing).item() == about(expected, 0.3)


@pytest.mark.parametrize("dim", [1, 5])
def test_entropy_of_separate_clusters(dim):
    sample = torch.randn(2000, dim) + 40 * torch.randint(3, (2000, 1))
    assert entropy(sample).item() == about(dim * NORMAL + math.log(3), 0.15)


@pytest.mark.parametrize("stray", [1e4, -1e30])
def test_a_stray_row_changes_little(stray):
    x, y = correlated(2000, 0.8, 2)
    x[0], other = stray, torch.randn(2000, 2)
    assert entropy(x[:, :1]).item() == about(NORMAL, 0.06 if stray > 0 else 0.2)
    assert entropy(x).item() == about(2 * NORMAL, 0.1 if stray > 0 else 0.3)
    assert mutual_information(x, y).item() == about(2 * shared(0.8), 0.08)
    assert kl_divergence(x, other).item() == about(0, 0.03)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.round(decimals=1),
        lambda x: x.bfloat16(),
        lambda x: x[torch.randint(len(x), (len(x),))],
        lambda x: x.repeat(5, 1),
    ],
    ids=["rounded", "bfloat16", "resampled", "repeated"],
)
def test_ties_do_not_look_like_peaks(spoil):
    sample = spoil(torch.cat([*correlated(5000, 0.8), torch.randn(5000, 1)], 1))
    assert entropy(sample[:, :1]).item() == about(NORMAL, 0.07)
    assert entropy(sample).item() == about(3 * NORMAL - shared(0.8), 0.1)
    assert mutual_information(sample[:, :1], sample[:, 1:2]).item() == about(shared(0.8), 0.07)
    assert mutual_information(sample[:, :2], sample[:, 2:]).item() == about(0, 0.02)


def test_discrete_columns_and_atoms_count_as_categories():
    x, coin = torch.randn(3000, 1), torch.randint(2, (3000, 1))
    assert entropy(coin * 7.5).item() == about(LOG_2, 0.005)
    assert entropy(torch.cat([x, coin], 1)).item() == about(NORMAL + LOG_2, 0.05)
    assert entropy(x.relu()).item() == about((LOG_2 + NORMAL) / 2, 0.04)


def test_a_constant_column_adds_nothing():
    x = torch.randn(2000, 1)
    beside = [entropy(torch.cat([x, torch.full_like(x, c)], 1)).item() for c in (0, 1 / 3, 1e9)]
    assert beside == [beside[0]] * 3
    assert beside[0] == about(entropy(x).item(), 0.02)
    assert mutual_information(x, torch.ones_like(x)).item() == about(0, 1e-6)


@pytest.mark.parametrize("rho", [0.0, 0.6, 0.999])
@pytest.mark.parametrize("dim", [1, 20])
def test_mutual_information_of_normal_pairs(rho, dim):
    actual = mutual_information(*correlated(1000, rho, dim)).item()
    assert actual == about(dim * shared(rho), 0.06 * dim**0.5 if rho else 0.05)


@pytest.mark.parametrize("bend", [lambda x: (3 * x).exp(), lambda x: -(10 * x).exp(), torch.sinh])
def test_a_monotone_map_keeps_the_information(bend):
    x, y = correlated(2000, 0.8)
    assert mutual_information(bend(x), y).item() == about(mutual_information(x, y).item(), 0.02)


def test_dependence_without_correlation():
    x = torch.randn(4000, 1)
    y = x * torch.randn(4000, 1).sign() * 0.9 + 0.19**0.5 * torch.randn(4000, 1)
    joint = sum(stats.norm.pdf(y, sign * 0.9 * x, 0.19**0.5) for sign in (1, -1)) / 2
    expected = np.log(joint / stats.norm.pdf(y)).mean()
    assert mutual_information(x, y).item() == about(expected, 0.05)


def test_shared_clusters_are_not_overcounted():
    x, y = torch.randn(2, 1000, 10) + 15 * torch.randint(3, (1000, 1))
    assert math.log(3) - 0.35 < mutual_information(x, y).item() < math.log(3) + 0.1


@pytest.mark.parametrize(("dim", "classes"), [(1, 2), (20, 2), (2, 10), (2, 30)])
def test_labels(dim, classes):
    x, labels = torch.randn(3000, dim), torch.randint(classes, (3000, 1))
    apart = mutual_information(x + 20 * labels, labels).item()
    assert math.log(classes) * 0.98 < apart <= math.log(classes)
    assert mutual_information(labels, x).item() == about(0, 0.02)

    means = torch.randn(classes, dim) * 1.5 / dim**0.5
    x = x + means[labels[:, 0]]
    posterior = (-torch.cdist(x, means).square() / 2).log_softmax(1).gather(1, labels)
    expected = math.log(classes) + posterior.mean().item()
    assert mutual_information(x, labels).item() == about(expected, 0.03)


def test_two_labels():
    coin, flipped = torch.randint(2, (5000, 1)), torch.rand(5000, 1) < 0.1
    expected = LOG_2 - special.entr([0.1, 0.9]).sum()
    assert mutual_information(coin, coin ^ flipped).item() == about(expected, 0.03)
    expected = special.rel_entr([0.1, 0.9], [0.5, 0.5]).sum()
    assert kl_divergence(flipped, coin).item() == about(expected, 0.03)


@pytest.mark.parametrize("dim", [2, 16])
@pytest.mark.parametrize("bend", [torch.clone, torch.exp])
def test_kl_divergence(dim, bend):
    p, q = torch.randn(2000, dim), torch.randn(2500, dim) * 1.2 + 0.5
    expected = dim * (math.log(1.2) + (1 + 0.25) / (2 * 1.44) - 0.5)
    assert kl_divergence(bend(p), bend(q)).item() == about(expected, 0.06 * dim**0.5)


@pytest.mark.parametrize(("rows", "dim"), [(64, 64), (64, 200), (140, 64)])
def test_hardly_more_rows_than_columns(rows, dim):
    p, q = torch.randn(2, rows, dim)
    assert entropy(p).item() == pytest.approx(dim * NORMAL, rel=0.04)
    assert kl_divergence(p + 1, q).item() == pytest.approx(dim / 2, rel=0.25)
    assert kl_divergence(p, q).item() < dim / 40


def test_kl_divergence_far_apart_and_between_clusters():
    p, q = torch.randn(2, 3000, 4)
    assert kl_divergence(p + 4, q).item() == pytest.approx(32, rel=0.1)
    assert kl_divergence(p, q + 10 * torch.randint(3, (3000, 1))).item() == about(math.log(3), 0.1)


@pytest.mark.parametrize("bend", [torch.clone, torch.relu, torch.exp])
def test_samples_may_share_rows(bend):
    a = bend(torch.randn(500, 8))
    for other in (a, a.flip(0), a[:250]):
        assert kl_divergence(a, other).item() == about(0, 0.02)


@pytest.mark.parametrize("bandwidth", [None, 0.2])
def test_weights_change_the_law(bandwidth):
    """Weighted by a ratio of densities, wide independent draws stand for a correlated pair."""
    sample = torch.randn(6000, 2, dtype=torch.float64) * 1.5
    target = stats.multivariate_normal(cov=[[1, 0.6], [0.6, 1]])
    weights = target.pdf(sample) / stats.norm(0, 1.5).pdf(sample).prod(1)
    x, y, other = *sample.split(1, 1), torch.randn(6000, 2)
    assert entropy(x, bandwidth, weights=weights).item() == about(NORMAL, 0.04)
    assert entropy(sample, bandwidth, weights=weights).item() == about(target.entropy(), 0.06)
    assert mutual_information(x, y, bandwidth, weights=weights).item() == about(shared(0.6), 0.04)
    assert kl_divergence(sample, other, bandwidth, p_weights=weights).item() == about(
        shared(0.6), 0.06
    )
    assert mutual_information(
        x, y > 0, weights=weights * (x * y > 0)[:, 0].numpy()
    ).item() == about(LOG_2, 0.01)


def test_a_given_bandwidth_means_kernel_densities():
    x, y = torch.randn(2, 40, 2, dtype=torch.float64)

    def mean_log_density(query, data):
        terms = stats.norm.logpdf(query[:, None] - data, 0, 0.7).sum(2)
        if query is data:
            np.fill_diagonal(terms, -np.inf)
        return special.logsumexp(terms, 1).mean() - math.log(len(data) - (query is data))

    of_x, of_y, of_both = (mean_log_density(v, v) for v in (x, y, torch.cat([x, y], 1)))
    assert entropy(x, 0.7).item() == pytest.approx(-of_x)
    assert kl_divergence(x, y, 0.7).item() == pytest.approx(of_x - mean_log_density(x, y))
    for bandwidth in (0.7, [0.7] * 4, torch.eye(4, dtype=torch.float64) * 0.49):
        assert mutual_information(x, y, bandwidth).item() == pytest.approx(of_both - of_x - of_y)


def test_a_bandwidth_matches_tables_by_label():
    table, widths = pd.DataFrame(torch.randn(30, 2).numpy(), columns=["a", "b"]), [0.3, 2.0]
    swapped = pd.Series(widths, table.columns)[::-1]
    assert entropy(table, swapped) == entropy(table, widths)
    assert kl_divergence(table + 1, table, swapped) == kl_divergence(table + 1, table, widths)
    sides = table[["a"]], table[["b"]]
    assert mutual_information(*sides, swapped) == mutual_information(*sides, widths)


def test_bad_arguments():
    x = torch.randn(10, 2)
    for message, call in {
        "at least two rows": lambda: entropy(x[:1]),
        "pair up": lambda: mutual_information(x, x[:5]),
        "do not broadcast": lambda: kl_divergence(x.expand(2, 10, 2), x.expand(3, 10, 2)),
        "give one": lambda: entropy(x, bandwidth_type="full"),
        "q_weights must be finite and non-negative": lambda: kl_divergence(x, x, q_weights=x[:, 0]),
        "mask must have one value": lambda: entropy(x, mask=[True] * 9),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()

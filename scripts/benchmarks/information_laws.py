"""Laws whose entropy, mutual information or divergence is known.

Each takes a generator, a number of rows and a number of columns, and gives the samples and the answer.
None of them was used to choose the estimators or their constants.
"""

import math

import numpy as np
from scipy import linalg, special, stats

NORMAL = math.log(2 * math.pi * math.e) / 2


def _chain(random, n, dim, rho):
    """Normal columns, each correlated with the one before, and half their log determinant."""
    factor = np.linalg.cholesky(linalg.toeplitz(rho ** np.arange(dim)))
    return random.standard_normal((n, dim)) @ factor.T, np.log(factor.diagonal()).sum()


def _with_margins(law, normal):
    return law.ppf(special.ndtr(normal))


def _t_entropy(degrees, dim):
    return stats.multivariate_t(shape=np.eye(dim), df=degrees).entropy()


def _t_scales(random, n, degrees):
    return np.sqrt(degrees / random.chisquare(degrees, (n, 1)))


def copula_entropy(law, rho):
    def draw(random, n, dim):
        normal, volume = _chain(random, n, dim, rho)
        return (_with_margins(law, normal),), dim * law.entropy() + volume

    return draw


def t_entropy(random, n, dim):
    normal, volume = _chain(random, n, dim, 0.4)
    return (normal * _t_scales(random, n, 4),), _t_entropy(4, dim) + volume


def counts_entropy(random, n, dim):
    counts = random.poisson(2.0, (n, 1))
    sample = np.hstack([counts, counts / 2 + random.standard_normal((n, dim - 1))])
    return (sample,), stats.poisson(2.0).entropy() + (dim - 1) * NORMAL


def bits_entropy(random, n, dim):
    bits = (dim + 1) // 2
    sample = np.hstack([random.random((n, bits)) < 0.3, random.logistic(size=(n, dim - bits))])
    return (sample,), bits * stats.bernoulli(0.3).entropy() + (dim - bits) * 2


def _channel(random, n, dim, gain):
    """Normal x, and y a dense mix of its columns plus noise, both of unit variance."""
    mixing = np.random.default_rng(dim).standard_normal((dim, dim))
    mixing *= gain / np.linalg.norm(mixing, axis=0)
    x = random.standard_normal((n, dim))
    y = (x @ mixing + random.standard_normal((n, dim))) / math.hypot(1, gain)
    return x, y, np.linalg.slogdet(np.eye(dim) + mixing.T @ mixing)[1] / 2


def copula_information(of_x, of_y, gain):
    def draw(random, n, dim):
        x, y, answer = _channel(random, n, dim, gain)
        return (_with_margins(of_x, x), _with_margins(of_y, y)), answer

    return draw


def t_information(random, n, dim):
    (x, y, answer), scales = _channel(random, n, dim, 1.0), _t_scales(random, n, 4)
    return (x * scales, y * scales), answer + 2 * _t_entropy(4, dim) - _t_entropy(4, 2 * dim)


def unequal_classes(random, n, dim):
    """Three classes of different shares, means and widths; the answer is a mean over 200,000 rows."""
    shares, widths = np.array([0.6, 0.3, 0.1]), np.array([1.0, 1.3, 0.8])
    means = np.array([0.0, 2.0, -2.5]) / math.sqrt(dim)
    labels = random.choice(3, 200_000, p=shares)
    x = means[labels, None] + widths[labels, None] * random.standard_normal((len(labels), dim))
    squares = (x * x).sum(1, keepdims=True) - 2 * x.sum(1, keepdims=True) * means + dim * means**2
    posterior = special.softmax(np.log(shares / widths**dim) - squares / (2 * widths**2), 1)
    return (x[:n], labels[:n, None]), stats.entropy(shares) - stats.entropy(
        posterior, axis=1
    ).mean()


def overlapping_steps(random, n, dim):
    """The first column is uniform from the label to 2 above it; the others are noise."""
    labels, x = random.integers(5, size=(n, 1)), 2 * random.random((n, dim))
    x[:, :1] += labels
    return (x, labels), math.log(5) - 0.8 * math.log(2)


def unrelated_labels(random, n, dim):
    return (random.gumbel(size=(n, dim)), random.integers(4, size=(n, 1))), 0.0


def waves(random, n, dim):
    x = random.uniform(-math.pi, math.pi, (n, dim))
    grid, centres = np.linspace(-3, 3, 1201), np.sin(np.linspace(0, 2 * math.pi, 720, False))
    spread = special.entr(stats.norm.pdf(grid[:, None], centres, 0.25).mean(1)).sum() * 0.005
    y = np.sin(2 * x) + 0.25 * random.standard_normal((n, dim))
    return (x, y), dim * (spread - NORMAL - math.log(0.25))


def copula_divergence(law):
    def draw(random, n, dim):
        (p, volume), q = _chain(random, n, dim, 0.5), random.standard_normal((n, dim))
        return (_with_margins(law, p + 0.3), _with_margins(law, q)), dim * 0.045 - volume

    return draw


def same_law(random, n, dim):
    return tuple(_chain(random, n, dim, 0.5)[0] ** 3 for _ in "pq"), 0.0


ENTROPY = {
    "Gaussian": [copula_entropy(stats.norm(3, 2), rho) for rho in (0.3, 0.9)],
    "skewed": [copula_entropy(law, 0.6) for law in (stats.gamma(1.5), stats.weibull_min(0.7))],
    "heavy-tailed": [t_entropy, copula_entropy(stats.t(1.5), 0.5)],
    "mixed discrete": [counts_entropy, bits_entropy],
    "independent": [copula_entropy(law, 0.0) for law in (stats.beta(2, 5), stats.laplace())],
}
INFORMATION = {
    "Gaussian": [copula_information(stats.norm(), stats.norm(), gain) for gain in (0.5, 2.0)],
    "skewed": [
        copula_information(stats.chi2(1), stats.gamma(3), 1.0),
        copula_information(stats.weibull_min(0.5), stats.norm(), 1.5),
    ],
    "heavy-tailed": [t_information, copula_information(stats.cauchy(), stats.laplace(), 1.0)],
    "mixed discrete": [unequal_classes, overlapping_steps],
    "independent": [copula_information(stats.laplace(), stats.gamma(2), 0.0), unrelated_labels],
    "curved": [waves],
}
DIVERGENCE = {
    "Gaussian": [copula_divergence(stats.norm())],
    "skewed": [copula_divergence(stats.gamma(1.5))],
    "heavy-tailed": [copula_divergence(stats.laplace())],
    "equal": [same_law],
}

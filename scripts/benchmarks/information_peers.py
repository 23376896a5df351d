"""The classical neighbour estimators, written plainly on SciPy. Each answers for several k at once."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.special import digamma, gammaln

NEIGHBORS = np.array([1, 3, 10])
_TREE_COLUMNS = 6


def _radii(query, data, ks, p=np.inf):
    return KDTree(data).query(query, ks, p=p, workers=-1)[0]


def _untied(x):
    """Of unit variance, with ties broken as scikit-learn breaks them."""
    return x / x.std(0) + 1e-10 * np.random.default_rng(x.shape[1]).standard_normal(x.shape)


def _counts_inside(x, radii):
    if x.shape[1] > _TREE_COLUMNS:
        distances = cdist(x, x, "chebyshev")
        return np.stack([(distances < r[:, None]).sum(1) for r in radii.T], 1)
    tree, inside = KDTree(x), np.nextafter(radii, 0).T
    return np.stack([tree.query_ball_point(x, r, np.inf, return_length=True) for r in inside], 1)


def dithered(x):
    """Whole numbers spread over their cells, which leaves the entropy as it is."""
    whole = (x == x.round()).all(0)
    return x + whole * np.random.default_rng(0).random(x.shape)


def kozachenko_leonenko(x, ks=NEIGHBORS):
    x, (n, dim) = dithered(x), x.shape
    radii = _radii(x / x.std(0), x / x.std(0), np.add(ks, 1), p=2)
    log_ball = dim / 2 * np.log(np.pi) - gammaln(dim / 2 + 1) + np.log(x.std(0)).sum()
    return digamma(n) - digamma(ks) + log_ball + dim * np.log(radii).mean(0)


def kraskov(x, y, ks=NEIGHBORS):
    """For labels, in Ross's form: neighbours are sought within the class."""
    x = _untied(x)
    if y.dtype.kind == "i":
        radii, sizes = np.empty((len(x), len(ks))), np.bincount(y[:, 0])[y]
        for label in np.unique(y):
            rows = y[:, 0] == label
            radii[rows] = _radii(x[rows], x[rows], np.add(ks, 1))
    else:
        joint = np.hstack([x, y := _untied(y)])
        radii = _radii(joint, joint, np.add(ks, 1))
        sizes = _counts_inside(y, radii)
    margins = digamma(_counts_inside(x, radii)) + digamma(sizes)
    return (digamma(len(x)) + digamma(ks) - margins.mean(0)).clip(0)


def wang(p, q):
    """Wang, Kulkarni and Verdu's divergence."""
    ratios = _radii(p, q, NEIGHBORS, p=2) / _radii(p, p, NEIGHBORS + 1, p=2)
    return (p.shape[1] * np.log(ratios).mean(0) + np.log(len(q) / (len(p) - 1))).clip(0)

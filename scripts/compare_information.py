"""Mean absolute errors of the information estimates and their peers, on laws with known answers.

Each peer is shown at its best setting for the family.
"""

import argparse
from collections import defaultdict

import numpy as np
from benchmarks import information_laws as laws
from benchmarks import information_peers as peers
from scipy.stats import differential_entropy
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression

from torchdensity import functional

# Draws of each law, by rows and columns; fewer where the peers are slow.
DRAWS = {(500, 1): 20, (500, 2): 6, (500, 5): 6, (500, 20): 4}
DRAWS |= {(5000, 1): 8, (5000, 2): 2, (5000, 5): 1, (5000, 20): 1}


def scipy_entropy(x):
    methods = ("vasicek", "van es", "ebrahimi", "correa")
    return [differential_entropy(peers.dithered(x)[:, 0], method=method) for method in methods]


def scikit_learn(x, y):
    estimate = mutual_info_classif if y.dtype.kind == "i" else mutual_info_regression
    return [estimate(x, y[:, 0], n_neighbors=int(k), random_state=0)[0] for k in peers.NEIGHBORS]


# The laws, the peer for any number of columns, and the one for a single column.
SUBJECTS = {
    "entropy": (laws.ENTROPY, peers.kozachenko_leonenko, scipy_entropy),
    "mutual_information": (laws.INFORMATION, peers.kraskov, scikit_learn),
    "kl_divergence": (laws.DIVERGENCE, peers.wang, None),
}


def errors(family, estimators, seed):
    """By estimator and number of columns, the mean error of each setting."""
    found = defaultdict(list)
    for number, law in enumerate(family):
        for (n, dim), draws in DRAWS.items():
            random = np.random.default_rng([seed, number, n, dim])
            drawn = [law(random, n, dim) for _ in range(draws)]
            for estimator in estimators[: 3 if dim == 1 else 2]:
                each = [abs(np.asarray(estimator(*data)) - answer) for data, answer in drawn]
                found[estimator, dim].append(np.mean(each, 0))
    return {key: np.mean(cells, 0) for key, cells in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", default=list(SUBJECTS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    dims = sorted({dim for _, dim in DRAWS})
    for subject in arguments.subjects:
        families, general, single = SUBJECTS[subject]
        estimators = [getattr(functional, subject), general, *[single] * bool(single)]
        print(f"\n{subject} / {' / '.join(peer.__name__ for peer in estimators[1:])}\n")
        print(f"| family | all | {' | '.join(f'D = {dim}' for dim in dims)} |\n{'|---' * 6}|")
        for name, family in families.items():
            found = errors(family, estimators, arguments.seed)
            cells = [[np.mean([found[e, dim] for dim in dims], 0) for e in estimators[:2]]]
            cells += [[found[e, dim] for e in estimators if (e, dim) in found] for dim in dims]
            texts = (" / ".join(f"{np.min(error):.3f}" for error in cell) for cell in cells)
            print(f"| {name} | {' | '.join(texts)} |", flush=True)


if __name__ == "__main__":
    main()

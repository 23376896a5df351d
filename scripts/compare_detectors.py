"""Area under the ROC curve of OutlierDetector and its peers, on tables with known outliers.

Clean: trained on half of the inliers, and scored on the rest. Contaminated: trained and scored on
the whole table. The data comes from the folder named by TORCHDENSITY_DATA.
"""

import warnings

import numpy as np
from benchmarks.outlier_tables import SET_ASIDE, TUNING, clean_split, data_folder, table
from pyod.models.ecod import ECOD
from pyod.models.knn import KNN
from pyod.models.lof import LOF
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import torchdensity as td


def negated(make):
    return lambda X, query: -make().fit(X).score_samples(X if query is None else query)


def pyod(make):
    """On standardised columns; it scores its own training rows as it fits."""

    def oddness(X, query):
        scaler = StandardScaler().fit(X)
        model = make().fit(scaler.transform(X))
        if query is None:
            return model.decision_scores_
        return model.decision_function(scaler.transform(query))

    return oddness


DETECTORS = {
    "OutlierDetector": negated(td.OutlierDetector),
    "isolation forest": negated(lambda: IsolationForest(random_state=0)),
    "KNN": pyod(KNN),
    "LOF": pyod(LOF),
    "ECOD": pyod(ECOD),
}


def areas(X, odd, training):
    """Each detector's clean area, then each one's contaminated area."""
    clean = [
        roc_auc_score(odd[~training], f(X[training], X[~training])) for f in DETECTORS.values()
    ]
    return clean + [roc_auc_score(odd, oddness(X, None)) for oddness in DETECTORS.values()]


def show(name, values):
    print(f"| {name} | " + " | ".join(f"{value:.3f}" for value in values) + " |", flush=True)


def main():
    warnings.simplefilter("ignore")
    print("clean, then contaminated:", ", ".join(DETECTORS))
    results = {}
    for name in TUNING + SET_ASIDE:
        X, odd = table(name)
        results[name] = areas(X, odd, clean_split(odd))
        show(name, results[name])
    odds = [name for name in results if ":" not in name]
    for label, names in {"tuning": TUNING, "set aside": SET_ASIDE, "ODDS": odds}.items():
        show(f"mean of {len(names)}: {label}", np.mean([results[name] for name in names], 0))
    intents = np.load(data_folder() / "intents.npz")
    parts = [intents[name].astype(np.float32) for name in ("train", "test", "out_of_scope")]
    source = np.repeat(range(3), [len(part) for part in parts])
    show("intents, out of scope", areas(np.concatenate(parts), source == 2, source == 0))


if __name__ == "__main__":
    main()

"""The default model against scikit-learn's cross-validated ones, over three outer folds.

    python benchmarks/accuracy.py [TABLE ...]

Every method sees the same training rows and groups. The error is the misclassification rate, or the
RMSE in units of the response's standard deviation.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from common import FRESH_SEED, print_table
from scipy.stats import rankdata
from sklearn.compose import TransformedTargetRegressor
from sklearn.cross_decomposition import PLSRegression
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LassoLarsCV, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from threadpoolctl import threadpool_limits
from training import TABLES, read_benchmark_table

import sparsedeploy as sd
from sparsedeploy.estimators.folds import assign_time_blocks, make_folds

PEERS = ("L1", "L2", "PLS", "RBF SVM")
N_FOLDS = 3
LARGE_ROW_COUNT = 3000  # From here the peers tune in three folds instead of five.
COMPONENTS = (1, 2, 3, 5, 7, 10, 14, 20)


class PLSDiscriminant(PLSRegression):
    """PLS on the classes' indicators."""

    def fit(self, X, y):
        self.labels_ = np.unique(y)
        return super().fit(X, 1.0 * (y[:, None] == self.labels_))

    def predict(self, X):
        return self.labels_[super().predict(X).argmax(axis=1)]

    def score(self, X, y):
        return np.mean(self.predict(X) == y)


def build_peers(is_classification, shape, folds):
    components = {"n_components": [k for k in COMPONENTS if k <= min(shape[0] // 2, shape[1])]}
    if is_classification:
        l1 = LogisticRegression(l1_ratio=1, solver="liblinear", tol=1e-2, random_state=0)
        grids = [
            (OneVsRestClassifier(l1), {"estimator__C": np.logspace(-2, 2, 5)}),
            (LogisticRegression(tol=1e-3, max_iter=300), {"C": np.logspace(-3, 2, 6)}),
            (PLSDiscriminant(scale=False), components),
            (SVC(), {"C": [1, 10, 100]}),
        ]
        return [GridSearchCV(*grid, cv=folds) for grid in grids]
    grids = [
        (Ridge(), {"alpha": np.logspace(-4, 4, 9)}),
        (PLSRegression(scale=False), components),
        (MultiOutputRegressor(SVR()), {"estimator__C": [1, 10, 100]}),
    ]
    models = [MultiOutputRegressor(LassoLarsCV(cv=folds, max_iter=200))]
    models += [GridSearchCV(*grid, cv=folds, scoring="neg_mean_squared_error") for grid in grids]
    return [TransformedTargetRegressor(model, transformer=StandardScaler()) for model in models]


def make_outer_splits(table):
    """Return the labels, the groups and the outer folds."""
    is_classification, n_rows = table.task == "classification", len(table.X)
    y = np.asarray(table.y) if is_classification else np.asarray(table.y, float).reshape(n_rows, -1)
    classes, groups = (y if is_classification else None), table.groups
    if table.order is not None:
        groups = np.empty(n_rows, dtype=int)
        groups[table.order] = assign_time_blocks(
            n_rows, 15, y[table.order] if is_classification else None
        )
    return y, groups, make_folds(n_rows, N_FOLDS, classes=classes, groups=groups, seed=FRESH_SEED)


def compute_error(y, test, predicted):
    if y.ndim == 1:
        return np.mean(predicted != y[test])
    return np.sqrt(np.mean(((predicted.reshape(len(test), -1) - y[test]) / y.std(axis=0)) ** 2))


def measure_peer_errors(table, y, groups, train, test):
    is_classification, training_groups = y.ndim == 1, None if groups is None else groups[train]
    n_folds = 5 if len(y) < LARGE_ROW_COUNT else 3
    folds = make_folds(
        len(train), n_folds, classes=y[train] if is_classification else None, groups=training_groups
    )
    scaler = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    X = pd.get_dummies(table.X).to_numpy(float)
    X_train, X_test = scaler.fit_transform(X[train]), scaler.transform(X[test])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        models = build_peers(is_classification, X_train.shape, folds)
        return [
            compute_error(y, test, model.fit(X_train, y[train]).predict(X_test)) for model in models
        ]


def measure_search_error(table, y, groups, train, test):
    training_groups = None if groups is None else groups[train]
    network = sd.search(
        table.X.iloc[train],
        y[train],
        training_groups,
        task=table.task,
        random_state=0,
        progress=str,
    )
    return compute_error(y, test, network.predict(table.X.iloc[test]))


def compare_methods(name):
    """Return each method's mean error, the search's first, and the best linear standard error."""
    table = read_benchmark_table(name)
    y, groups, splits = make_outer_splits(table)
    jobs = [(table, y, groups, *split) for split in splits]
    errors = np.array([[measure_search_error(*job), *measure_peer_errors(*job)] for job in jobs])
    best = errors[:, 1 + errors[:, 1:4].mean(axis=0).argmin()]
    return errors.mean(axis=0), best.std(ddof=1) / np.sqrt(len(best))


def print_comparison(names):
    ranks = []

    def generate_rows():
        for name in names:
            means, standard_error = compare_methods(name)
            ranks.append(rankdata(means.round(4)))
            behind = means[0] > means[1:4].min() + standard_error
            yield (
                name,
                *(f"{mean:.3f}" for mean in means),
                f"{standard_error:.3f}",
                "behind" * int(behind),
            )
        yield "mean rank", *(f"{rank:.2f}" for rank in np.mean(ranks, axis=0)), "", ""

    print_table(["table", "default", *PEERS, "standard error", ""], generate_rows())


if __name__ == "__main__":
    with threadpool_limits(1):
        print_comparison(sys.argv[1:] or TABLES)

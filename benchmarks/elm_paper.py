"""The ELM paper's table and its three figures: `elm_paper.py [DESCENT_STEPS]`."""

import sys
import warnings

import numpy as np
from common import ROOT, load_mice, print_table
from matplotlib.figure import Figure
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupShuffleSplit, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from sparsedeploy import ELMClassifier

PENALTIES = {"no penalty": None, "L1": "l1", "L2": "l2"}
X, y, mouse = load_mice()
BY_ROW = list(ShuffleSplit(10, train_size=701, test_size=346, random_state=0).split(X))
BY_MOUSE = list(GroupShuffleSplit(10, test_size=1 / 3, random_state=0).split(X, groups=mouse))


def evaluate_split(train, test, standardize, seed):
    """Return each model's test AUC, and the active unit count under L1."""
    models = {
        name: ELMClassifier(penalty=penalty, standardize=standardize, random_state=seed)
        for name, penalty in PENALTIES.items()
    }
    models["SVM"] = make_pipeline(StandardScaler() if standardize else "passthrough", SVC())
    for model in models.values():
        model.fit(X.iloc[train], y.iloc[train])
    aucs = [roc_auc_score(y.iloc[test], m.decision_function(X.iloc[test])) for m in models.values()]
    return *aucs, np.count_nonzero(models["L1"].coef_)


def generate_table_rows():
    for split, folds in {"by row": BY_ROW, "by mouse": BY_MOUSE}.items():
        for inputs, standardize in {"unscaled": False, "standardised": True}.items():
            results = [evaluate_split(*fold, standardize, seed) for seed, fold in enumerate(folds)]
            *aucs, units = np.transpose(results)
            cells = [f"{auc.mean():.3f} ± {auc.std(ddof=1):.3f}" for auc in aucs]
            yield f"{split}, {inputs}", *cells, f"{units.mean():.0f} ± {units.std(ddof=1):.0f}"


def fit_by_gradient_descent(n_steps):
    train, test = BY_ROW[0]
    settings = {"standardize": False, "solver": "gd", "max_iter": n_steps, "random_state": 0}
    return {
        name: ELMClassifier(penalty=penalty, **settings).fit(
            X.iloc[train], y.iloc[train], validation=(X.iloc[test], y.iloc[test])
        )
        for name, penalty in PENALTIES.items()
    }


def save_descent_figure(models):
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    auc, zeros, weights = figure.subplots(1, 3)
    bins = np.histogram_bin_edges([model.coef_ for model in models.values()], 41)
    for (name, model), style in zip(models.items(), ["-", "--", ":"], strict=True):
        history, line = model.history_, {"label": name, "linestyle": style}
        auc.semilogx(history["step"], history["auc"], **line)
        zeros.semilogx(history["step"], history["zeros"], **line)
        weights.hist(model.coef_[0], bins, histtype="step", linewidth=1.5, **line)
    auc.set(xlabel="descent steps", ylabel="test AUC")
    zeros.set(xlabel="descent steps", ylabel="units with |β| < 0.1", ylim=(0, 255))
    weights.set(xlabel="β after the last step", ylabel="units")
    auc.legend(frameon=False)
    path = ROOT / "docs" / "images" / "elm-descent.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    # Without a penalty the mice are separable, and descent stops long before the optimum.
    warnings.simplefilter("ignore", ConvergenceWarning)
    threadpool_limits(1)
    print_table(["test AUC", *PENALTIES, "SVM", "L1 units of 250"], generate_table_rows())
    n_steps = int(sys.argv[1]) if sys.argv[1:] else 500_000
    models = fit_by_gradient_descent(n_steps)
    print_table(
        [f"after {n_steps:,} steps", *models],
        [
            [key, *(f"{model.history_[key][-1]:.3g}" for model in models.values())]
            for key in ("cost", "auc", "zeros")
        ],
    )
    save_descent_figure(models)

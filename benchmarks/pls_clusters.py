"""Whether clusters help on real tables, beside an ELM: python benchmarks/pls_clusters.py"""

import numpy as np
from common import load_table, print_table
from sklearn.datasets import load_wine
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import GroupShuffleSplit

from sparsedeploy import ClusterwiseSparsePLS, ELMRegressor
from sparsedeploy.estimators.folds import compute_standard_error

N_SPLITS, SEED = 20, 7000
MODELS = {
    "K = 1": ClusterwiseSparsePLS(1),
    "K = 2": ClusterwiseSparsePLS(2),
    "K chosen": ClusterwiseSparsePLS(),
    "ELM": ELMRegressor(alpha="auto", weight_range="auto"),
}


def compare_models(title, frame, label, groups, n_splits):
    """Each split holds out a quarter. Differences are from K = 1 on the same split."""
    X, y = frame.drop(columns=label).to_numpy(), frame[label].to_numpy()
    splits = GroupShuffleSplit(n_splits, test_size=0.25, random_state=SEED).split(X, y, groups)
    errors, counts = {name: [] for name in MODELS}, []
    for seed, (train, test) in enumerate(splits):
        for name, model in MODELS.items():
            model.set_params(random_state=seed).fit(X[train], y[train], groups=groups[train])
            errors[name].append(root_mean_squared_error(y[test], model.predict(X[test])))
        counts.append(MODELS["K chosen"].n_clusters_)
    rows = []
    for name, split_errors in errors.items():
        change = np.subtract(split_errors, errors["K = 1"])
        difference = f"{change.mean():+.3f} ± {compute_standard_error(change):.3f}"
        rows.append([name, f"{np.mean(split_errors):.3f}", difference, np.sum(change < -1e-9)])
    print(f"{title}: K > 1 was chosen in {np.sum(np.array(counts) > 1)} of {n_splits} splits\n")
    print_table(["model", "test RMSE", "difference", "splits better than K = 1"], rows)


if __name__ == "__main__":
    wine = load_wine(as_frame=True).data
    compare_models("wine", wine, "color_intensity", np.arange(len(wine)), N_SPLITS)
    mice = load_table("mice_protein.csv").dropna(subset="SOD1_N")
    mouse = mice["MouseID"].str.split("_").str[0].to_numpy(str)
    compare_models("mice, by mouse", mice.filter(regex="_N$"), "SOD1_N", mouse, N_SPLITS // 2)

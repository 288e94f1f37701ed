"""Clusterwise sparse PLS on the simulation and real tables: python benchmarks/pls_accuracy.py"""

import numpy as np
from common import load_table, measure_best_time, print_table
from sklearn.metrics import adjusted_rand_score, root_mean_squared_error

from sparsedeploy import ClusterwiseSparsePLS, SparsePLS
from sparsedeploy.datasets.clusters import BLOCK_SIZE, simulate_clusters

SEEDS = range(7000, 7020)  # Disjoint from the seeds on which defaults were tuned.


def evaluate_draw(shifted, seed):
    X, y, labels = simulate_clusters(shifted=shifted, seed=seed)
    X_new, y_new, _ = simulate_clusters(1000, shifted=shifted, seed=seed + 1000)
    model = ClusterwiseSparsePLS(random_state=seed).fit(X, y)
    others = [ClusterwiseSparsePLS(1), ClusterwiseSparsePLS(2, "plsda", "hard", seed)]
    fitted = [model, *(other.fit(X, y) for other in others)]
    true_coef = np.zeros((2, X.shape[1]))
    true_coef[0, :BLOCK_SIZE], true_coef[1, BLOCK_SIZE : 2 * BLOCK_SIZE] = 2, -2
    coef = model.coef_[[np.bincount(model.labels_[labels == k]).argmax() for k in (0, 1)], 0]
    return [
        adjusted_rand_score(labels, model.labels_),
        coef[true_coef != 0].all(),
        np.array_equal(coef != 0, true_coef != 0),
        np.abs(coef - true_coef)[true_coef != 0].mean(),
        *(root_mean_squared_error(y_new, estimator.predict(X_new)) for estimator in fitted),
    ]


def report_simulation():
    columns = []
    for shifted in (True, False):
        rand, recovered, exact, error, *rmses = np.transpose(
            [evaluate_draw(shifted, s) for s in SEEDS]
        )
        columns.append(
            {
                "draws with adjusted Rand index 1": f"{np.sum(rand == 1)}",
                "mean adjusted Rand index": f"{rand.mean():.3f}",
                "draws with the 30 true variables in each cluster": f"{recovered.sum():.0f}",
                "and no other variable": f"{exact.sum():.0f}",
                "mean error of those β": f"{error.mean():.2f}",
                "median test RMSE, all defaults": f"{np.median(rmses[0]):.2f}",
                "worst test RMSE, all defaults": f"{rmses[0].max():.2f}",
                "median test RMSE, K = 1": f"{np.median(rmses[1]):.1f}",
                "median test RMSE, K = 2, PLS-DA gate, hard rule": f"{np.median(rmses[2]):.1f}",
            }
        )
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_table([f"{len(SEEDS)} draws", "shifted", "unshifted"], rows)


def report_real_tables():
    genes, clinic = load_table("liver_genes.csv.gz").iloc[:, 1:], load_table("liver_clinic.csv")
    published = SparsePLS(2, 0.9).fit(genes, clinic["ALT.IU.L."])
    print(f"Liver, ALT, eta 0.9, 2 components: {published.support_.sum()} genes\n")
    corn, cassava, tone = map(load_table, ["corn_m5.csv", "cassava_nir.csv.gz", "tone.csv"])
    properties = ["moisture", "oil", "protein", "starch"]
    spectra = cassava.drop(columns=["pigment", "year"]).select_dtypes("number")
    tables = {
        "liver, ALT": (genes, clinic["ALT.IU.L."], None),
        "liver, 10 markers": (genes, clinic.iloc[:, 1:11], None),
        "corn, 4 responses": (
            corn.drop(columns=properties).select_dtypes("number"),
            corn[properties],
            None,
        ),
        "cassava, by year": (spectra, cassava["pigment"], cassava["year"]),
        "tone": (tone[["stretchratio"]], tone["tuned"], None),
    }
    print_table(
        ["table", *(f"K = {k}" for k in range(1, 5)), "chosen K", "variables", "seconds"],
        [[name, *build_table_row(*data)] for name, data in tables.items()],
    )


def build_table_row(X, y, groups):
    seconds, model = measure_best_time(
        lambda: ClusterwiseSparsePLS(random_state=0).fit(X, y, groups), 1
    )
    errors = [
        f"{r['fit_rmse']:.3g} / {r['cv_rmse']:.4g} ± {r['cv_error']:.3g}" for r in model.table_
    ]
    return [*errors, model.n_clusters_, model.coef_.any(axis=(0, 1)).sum(), f"{seconds:.1f}"]


if __name__ == "__main__":
    report_simulation()
    report_real_tables()

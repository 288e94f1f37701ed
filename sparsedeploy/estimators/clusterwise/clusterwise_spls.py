"""Clusterwise sparse PLS."""

from typing import Any

from sparsedeploy.estimators.clusterwise.clusterwise import ClusterwiseRegressor


class ClusterwiseSparsePLS(ClusterwiseRegressor):
    """A `ClusterwiseRegressor` of Chun and Keleş's sparse PLS, which by default also selects K.

    Parameters
    ----------
    n_clusters : int or "auto", default="auto"
        K. "auto" tries 1 to 4, and a larger K must be significantly better than a smaller one.
    gate, rule, random_state, algorithm, in_sample, n_starts, n_jobs
        As in `ClusterwiseRegressor`, which also lists the fitted attributes.
    """

    def __init__(
        self,
        n_clusters: int | str = "auto",
        gate: str = "auto",
        rule: str = "auto",
        random_state: Any = None,
        algorithm: str = "stochastic",
        in_sample: bool = False,
        n_starts: int = 6,
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(
            "spls", n_clusters, algorithm, gate, rule, in_sample, n_starts, random_state, n_jobs
        )

"""Gates, which map X to cluster logits, and rules, which combine the clusters' predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from zlib import crc32

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.clusterwise.density import ClusterGaussians, cross_validate_gate
from sparsedeploy.estimators.pls.local_pls import ChunKeles
from sparsedeploy.estimators.pls.plsda import fit_discriminant, fit_logistic_link
from sparsedeploy.network.layers import Dense, Quadratic, predict_mixture

NO_GATE = "none"  # Of a single cluster.
EXPORT_ERRORS = {
    "neighbours": "gate='neighbours' stores the training rows, so it cannot be saved or exported; "
    "use gate='density' or gate='plsda'",
    "random": "rule='random' cannot be saved or exported; use rule='soft', whose expected squared "
    "error is never larger, or rule='hard'",
}
DENSITY_VARIABLES = 24  # Per cluster.
SEPARATING_VARIABLES = 8
FAMILYWISE_ERROR_RATE = 0.05  # A bound on the probability of any false separating variable.
ROWS_PER_WEIGHT = 20  # Above this ratio, the linear gate needs no PLS regularization.
NEIGHBOUR_COUNT = 5
# The maximum median margin between the density gate's two largest logits. A larger margin changes
# no hard assignment, and makes the soft rule too steep for 16-bit inputs.
MAX_MARGIN = 15


@dataclass(frozen=True, eq=False)
class NeighboursGate:
    """The log of each cluster's fraction among the nearest training rows."""

    columns: Array
    classifier: KNeighborsClassifier

    def __call__(self, X: Array) -> Array:
        return np.log(self.classifier.predict_proba(X[:, self.columns]) + 1e-300)


Gate = Dense | Quadratic | NeighboursGate


def select_gate_columns(
    X: Array, members: Array, coefs: Sequence[Array], max_per_cluster: int | None = None
) -> Array:
    """Return the variables of the local models, at most `max_per_cluster` from each.

    Variables whose means differ significantly between the clusters are added, because a variable
    can determine the cluster without entering any local model.
    """
    sizes = members.sum(axis=1)
    means = (members / sizes[:, None]) @ X
    # Chi-squared under the null hypothesis, at unit variance.
    between_squares = sizes @ (means - X.mean(axis=0)) ** 2
    selected = np.zeros(X.shape[1], dtype=bool)
    # A chi-squared tail bound with a Bonferroni correction over the columns.
    chi_squared_threshold = len(coefs) + 3 * np.log(X.shape[1] / FAMILYWISE_ERROR_RATE)
    for importance, threshold, max_count in [
        (between_squares, chi_squared_threshold, SEPARATING_VARIABLES),
        *((np.square(coef).sum(axis=1), 0, max_per_cluster) for coef in coefs),
    ]:
        top_columns = np.argsort(-importance, kind="stable")[:max_count]
        selected[top_columns[importance[top_columns] > threshold]] = True
    return np.flatnonzero(selected) if selected.any() else between_squares.argmax(keepdims=True)


@dataclass(frozen=True, eq=False)
class Clustering:
    """Training rows, their clusters and folds, and the local models, on which gates are fitted."""

    X: Array
    Y: Array
    labels: Array
    fold: Array
    experts: Sequence[Dense]
    history: Sequence[float]

    @property
    def members(self) -> Array:
        return self.labels == np.c_[: len(self.experts)]

    def predict_training_rows(self) -> Array:
        """Predict each training row with the model of its assigned cluster."""
        return predict_mixture(self.experts, self.X, self.members.T, soft=False)

    def fit_gate(self, name: str) -> Gate:
        gates: dict[str, Callable[[], Gate]] = {
            NO_GATE: lambda: Dense(np.zeros((self.X.shape[1], 1)), np.zeros(1)),
            "plsda": self._fit_plsda_gate,
            "density": self._fit_density_gate,
            "neighbours": self._fit_neighbours_gate,
        }
        return gates[name]()

    def _fit_plsda_gate(self) -> Dense:
        columns, indicators = self._select_columns(), 1.0 * self.members.T
        X = self.X[:, columns]
        if len(X) < ROWS_PER_WEIGHT * len(self.experts) * len(columns):
            layer, _ = fit_discriminant(
                X, indicators, ChunKeles((0,), max_components=10), self.fold
            )
        else:
            # With this many rows PLS would keep every component, so the logistic regression takes X
            # directly. Rows that fit several local models have noisy labels, so it is refitted on
            # the maximum a posteriori labels.
            errors = np.array([np.square(self.Y - e(self.X)).sum(axis=1) for e in self.experts])
            log_likelihoods = -errors.T * self.Y.size / (2 * errors[self.members].sum() + 1e-12)
            labels = (fit_logistic_link(X, indicators)(X) + log_likelihoods).argmax(axis=1)
            layer = fit_logistic_link(X, np.eye(len(self.experts))[labels])
        return Dense(self._expand_columns(layer.weights.T, columns).T, layer.bias)

    def _fit_density_gate(self) -> Quadratic:
        columns, members = self._select_columns(DENSITY_VARIABLES), self.members
        X = self.X[:, columns]
        _, inverse_temperature = cross_validate_gate(X, members, self.fold)
        fit = ClusterGaussians.fit(X, members, np.ones((1, len(X)), dtype=bool))
        bias = inverse_temperature * fit.bias[:, 0] + np.log(members.mean(axis=1))
        quadratic_terms = fit.compute_log_densities(X, 0) - fit.bias
        logits = np.sort(inverse_temperature * quadratic_terms + bias[:, None], axis=0)
        margin_scale = MAX_MARGIN / max(np.median(logits[-1] - logits[-2]), MAX_MARGIN)
        inverse_temperature, bias = margin_scale * inverse_temperature, margin_scale * bias
        projections = np.sqrt(inverse_temperature) * fit.projections[:, 0]
        return Quadratic(
            self._expand_columns(fit.means[:, 0], columns),
            self._expand_columns(inverse_temperature * fit.precisions[:, 0], columns),
            self._expand_columns(projections[:, projections.any(axis=(0, 2))], columns),
            bias - bias.max(),
        )

    def _fit_neighbours_gate(self) -> NeighboursGate:
        columns = self._select_columns()
        classifier = KNeighborsClassifier(min(NEIGHBOUR_COUNT, len(self.X)))
        return NeighboursGate(columns, classifier.fit(self.X[:, columns], self.labels))

    def _select_columns(self, max_per_cluster: int | None = None) -> Array:
        coefs = [expert.weights for expert in self.experts]
        return select_gate_columns(self.X, self.members, coefs, max_per_cluster)

    def _expand_columns(self, values: Array, columns: Array) -> Array:
        expanded = np.zeros((*values.shape[:-1], self.X.shape[1]))
        expanded[..., columns] = values
        return expanded


def predict_with_rule(
    X: Array, logits: Array, experts: Sequence[Dense], rule: str, seed: int
) -> Array:
    """Combine the experts by `rule`. Random draws are a deterministic function of seed and X."""
    if rule == "random":
        rng = np.random.default_rng([seed, crc32(X.tobytes())])
        logits = logits + rng.gumbel(size=logits.shape)
    return predict_mixture(experts, X, logits, soft=rule == "soft")

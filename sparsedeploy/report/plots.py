"""The report's plots. Each function returns a matplotlib figure."""

from sparsedeploy.report.event_plots import plot_event_recall
from sparsedeploy.report.model_plots import (
    beta_histogram,
    coefficients,
    components,
    convergence,
    effects,
    error_against_k,
    inputs,
    penalty_path,
    tradeoff,
)
from sparsedeploy.report.pls_plots import (
    plot_cluster_scores,
    plot_correlation_circle,
    plot_loadings,
    plot_scores,
)
from sparsedeploy.report.recording_plot import recording
from sparsedeploy.report.score_plots import (
    calibration,
    confusion,
    groups,
    plot_bland_altman,
    plot_residuals,
    predicted_against_observed,
    roc,
)

__all__ = [
    "beta_histogram",
    "calibration",
    "coefficients",
    "components",
    "confusion",
    "convergence",
    "effects",
    "error_against_k",
    "groups",
    "inputs",
    "penalty_path",
    "plot_bland_altman",
    "plot_cluster_scores",
    "plot_correlation_circle",
    "plot_event_recall",
    "plot_loadings",
    "plot_residuals",
    "plot_scores",
    "predicted_against_observed",
    "recording",
    "roc",
    "tradeoff",
]

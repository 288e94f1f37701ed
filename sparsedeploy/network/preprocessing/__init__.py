"""The preprocessing steps, from raw measurements to the inputs of the first layer."""

# The model file finds a step among the subclasses of `Step`, so each must be defined on import.
from sparsedeploy.network.preprocessing import columns, features, rows, windows

__all__ = ["columns", "features", "rows", "windows"]

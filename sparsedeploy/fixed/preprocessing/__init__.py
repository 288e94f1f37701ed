"""The integer forms of the preprocessing steps. They exchange the bit patterns of float32."""

# `quantize_pipeline` finds an integer form among the subclasses of `IntStep`.
from sparsedeploy.fixed.preprocessing import columns, rows

__all__ = ["columns", "rows"]

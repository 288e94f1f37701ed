"""The names that `--transform` takes. The command line's help loads this, so it has no imports."""

FILTERS = ("smooth", "derivative", "second-derivative")  # Indexed by the derivative's order.
TRANSFORMS = ("none", "log-ratio", "total", "log", "snv", *FILTERS)  # In order of application.

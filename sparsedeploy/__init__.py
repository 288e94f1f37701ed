"""From sensor recordings or an omics table to a verified model for a microcontroller."""

import lazy_loader

__version__ = "0.4.0"

# The public names are in __init__.pyi. Each loads on first use, so that exporting a model never
# waits for scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

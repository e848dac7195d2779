"""Federated optimisation that knows when it is stable."""

import lazy_loader

__version__ = "0.3.0"

# The public names are listed in __init__.pyi. Each is imported on first use, so that the command line
# starts without JAX or pandas.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Plots as matplotlib figures, and self-contained HTML pages. Neither holds a row of data."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

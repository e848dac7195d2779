"""How a result shows itself in a notebook."""

from importlib import import_module


class Displayed:
    """As a cell's last value it is shown as its report, with tables and plots."""

    def _repr_html_(self) -> str:
        # Reports are built on the results and load matplotlib, so they are found only when one is shown.
        return str(import_module("fedkeel.report.notebook").page_of(self).fragment())

"""A page built from text, tables and figures, and written as one HTML file that needs no other."""

from __future__ import annotations

import base64
import functools
import io
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import jinja2
import matplotlib
import pandas as pd
from markupsafe import Markup

from fedkeel import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Tone = Literal["good", "bad", "neutral"]

MOST_ROWS = 1000
SCROLLS_FROM = 25
NAMESPACES = Markup('<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"')
NUMBERS = re.compile(
    r"(?:[-−–+<±%.,/()[\]*\d\se]|to|inf|reference|see the curve)*"
)  # a column of such cells is set to the right


class Page:
    """Every string given to it is escaped."""

    def __init__(self, title: str, subject: str = "", verdict: str = "", tone: Tone = "neutral") -> None:
        self.top = {"title": title, "subject": subject, "verdict": verdict, "tone": tone}
        self.blocks: list[dict[str, Any]] = []

    def heading(self, text: str, lead: str = "") -> None:
        self.blocks.append({"kind": "heading", "text": text, "lead": lead})

    def notes(self, sentences: Iterable[str], look: Literal["notes", "cautions"] = "notes") -> None:
        if listed := list(sentences):
            self.blocks.append({"kind": "notes", "sentences": listed, "look": look})

    def facts(self, values: Mapping[str, Any]) -> None:
        """Short values, side by side."""
        self.blocks.append(
            {"kind": "facts", "pairs": [(label, cell(value)) for label, value in values.items()]}
        )

    def statements(self, pairs: Iterable[tuple[str, str]], sentences: bool = True) -> None:
        """Sentences begin with a capital, which would change a name."""
        self.blocks.append({"kind": "statements", "pairs": list(pairs), "sentences": sentences})

    def table(
        self, frame: pd.DataFrame, caption: str = "", folded: bool = False, indented: Sequence[bool] = ()
    ) -> None:
        """The frame without its index. A folded table opens on a click on its caption.

        With `indented`, the lines that it marks lie under the others, and the table is shown whole.
        """
        shown = frame.head(MOST_ROWS)
        rows = [list(map(cell, row)) for row in shown.itertuples(index=False)]
        numeric = [all(NUMBERS.fullmatch(row[place]) for row in rows) for place in range(1, shown.shape[1])]
        block = {
            "header": list(map(str, shown.columns)),
            "numeric": [False, *numeric],
            "rows": rows,
            "left_out": len(frame) - len(shown),
            "scrolls": len(shown) > SCROLLS_FROM * (3 if indented else 1),
            "indented": list(indented),
        }
        self.blocks.append({"kind": "table", "caption": caption, "folded": folded, **block})

    def figure(self, figure: Figure, caption: str) -> None:
        self.blocks.append({"kind": "figure", "figure": figure, "caption": caption})

    def write(self, path: str | PathLike[str]) -> Path:
        """Write to `path`, or to report.html in it if it is a folder."""
        path = Path(path) / "report.html" if Path(path).is_dir() else Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        text = _template().render(blocks=self.blocks, whole=True, drawn=svg, version=__version__, **self.top)
        path.write_text(text, encoding="utf-8", errors="replace")
        return path

    def fragment(self) -> str:
        """The page as one element, whose style reaches nothing outside it."""
        return _template().render(blocks=self.blocks, whole=False, drawn=image, **self.top)


@functools.cache
def _template() -> jinja2.Template:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def cell(value: Any, digits: int = 4) -> str:
    """A value as a table shows it: a number to `digits` significant digits, and a dash for a missing one."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Real) and not math.isnan(value):
        number = float(value)
        whole = abs(number) < 1e15 and (number.is_integer() or abs(number) >= 10 ** (digits - 1))
        return (f"{number:,.0f}" if whole else f"{number:#.{digits}g}").replace("-", "−")
    return "–" if value is None or value is pd.NA or isinstance(value, Real) else str(value)


def worded(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with spaces for underscores in its header, and without columns that are empty."""
    return frame.dropna(axis="columns", how="all").rename(columns=lambda name: str(name).replace("_", " "))


def svg(figure: Figure, number: int) -> Markup:
    """The figure as an element of a page. Labels are text nodes, which matplotlib has escaped."""
    buffer = io.StringIO()
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": str(number)}),
        warnings.catch_warnings(),
    ):
        # The browser sets the text, in its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    root, body = buffer.getvalue().partition("<svg")[2].split(">", 1)
    # HTML needs no namespaces, and the groups' ids would repeat from figure to figure.
    root, body = re.sub(r' xmlns[:\w]*="[^"]*"', "", root), re.sub(r'<g id="[\w.]+"', "<g", body)
    return Markup(f"<svg{root}>{body}")


def image(figure: Figure, number: int) -> Markup:
    """The figure as a picture, since a notebook that is not yet trusted drops an inline drawing."""
    drawing = svg(figure, number).replace(Markup("<svg"), NAMESPACES, 1)
    source = base64.b64encode(drawing.encode(errors="replace")).decode()
    return Markup(f'<img alt="A plot" src="data:image/svg+xml;base64,{source}">')

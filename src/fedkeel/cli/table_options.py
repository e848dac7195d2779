"""The flags that say how sites read and prepare their tables, shared by every command that takes files."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from fedkeel.errors import InputError

if TYPE_CHECKING:
    from fedkeel.engines.federation import Federation
    from fedkeel.tables.study import Study

ROWS = Parameter(group=Group("Preparing rows", sort_key=10))
FILES = Parameter(group=Group("Reading files", sort_key=11))


@Parameter(name="*", negative="", show_default=False)
@dataclass(frozen=True, kw_only=True)
class TableOptions:
    site: Annotated[str | None, ROWS] = None
    """The column that names each row's site, where a file holds several."""
    where: Annotated[tuple[str, ...], ROWS] = ()
    """Use only the rows that meet a condition, such as "split == 'train'"."""
    where_file: Annotated[Path | None, ROWS] = None
    """A UTF-8 file that holds one more condition, for a list too long for the command line."""
    missing: Annotated[tuple[str, ...], ROWS, Parameter(allow_leading_hyphen=True)] = ()
    """Values that stand for missing: chol=0,999, or a bare -99 for every column."""
    missing_as_level: Annotated[tuple[str, ...], ROWS] = ()
    """A category whose missing values are to be a level of their own, called missing."""
    rename: Annotated[tuple[str, ...], ROWS] = ()
    """OLD=NEW, wherever a file has a column OLD."""
    recode: Annotated[tuple[str, ...], ROWS] = ()
    """COLUMN:OLD=NEW,OLD=NEW. Write COLUMN@SITE to recode at one site only."""
    accept: Annotated[tuple[str, ...], ROWS] = ()
    """Go on past a check: COLUMN=VALUE for a spike of real values, a COLUMN, row-loss or withheld-rows."""
    weights: Annotated[str | None, ROWS] = None
    """The column of row weights."""
    event: Annotated[str | None, ROWS] = None
    """The outcome's value that is the event. By default it is the later of the two in sorted order."""
    site_intercepts: Annotated[bool, ROWS] = False
    """Give each site its own intercept."""
    exclude_sites: Annotated[tuple[str, ...], ROWS, Parameter(name="--exclude-site")] = ()
    """Leave a site out."""
    case_sensitive: Annotated[tuple[str, ...], ROWS] = ()
    """A column whose levels differ only in case, such as the genotypes AA, Aa and aa."""
    columns: Annotated[str | None, FILES] = None
    """Names for the columns of files that have no header, with commas between them."""
    sheet: Annotated[str | None, FILES] = None
    """The sheet of a workbook, by name or by number from 1."""
    separator: Annotated[str | None, FILES] = None
    """The character between cells, or the word tab."""
    decimal: Annotated[str | None, FILES] = None
    """The decimal mark: a point or a comma."""
    encoding: Annotated[str | None, FILES] = None
    """The encoding of text that is not UTF-8, UTF-16 or Windows-1252."""
    header_line: Annotated[int | None, FILES] = None
    """The line that holds the columns' names."""

    def keywords(self) -> dict[str, Any]:
        """The flags that were given, as keywords of `fk.fit`."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        given = {field.name: value for field, value in values if value != field.default}
        if path := given.pop("where_file", None):
            if not (condition := path.read_text("utf-8-sig").strip()):
                raise InputError(f"--where-file {path} is empty, and would keep every row")
            given["where"] = (*self.where, condition)
        return given

    def study(self, formula: str = "", **more: Any) -> "Study":
        from fedkeel.tables.study import Study

        keywords = self.keywords()
        keywords.pop("site", None)
        return Study.of(formula, **keywords | more)

    def open(self, files: Sequence[Path], study: "Study") -> "Federation":
        """The files as a federation in this process."""
        from fedkeel.tables.site.source import open_sites

        return open_sites(files, self.site, study)

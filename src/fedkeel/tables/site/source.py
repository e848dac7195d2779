"""Opening the sites' tables. A store holds one table, of one site or of several."""

import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from fedkeel.engines.federation import Federation, LocalFederation
from fedkeel.errors import InputError
from fedkeel.tables.files import Reading, Sheet, read_table
from fedkeel.tables.files.formats import Data, check_table, table_name
from fedkeel.tables.flow import listing
from fedkeel.tables.site.altered import filled
from fedkeel.tables.site.keys import key_of
from fedkeel.tables.site.prepared import sites_among
from fedkeel.tables.site.table import Table
from fedkeel.tables.study import Study, reading_of

Cached = TypeVar("Cached")


class TableStore:
    """One table and what has been computed from it. Work is done once for all its sites together."""

    def __init__(
        self,
        data: Data,
        name: str,
        site_column: str | None,
        reading: Reading,
        guarded: bool = False,
        allowed: Iterable[str] | None = None,
    ) -> None:
        self.data, self.name, self.site_column = data, name, site_column
        self.reading, self.guarded = reading, guarded
        self.allowed = None if allowed is None else tuple(allowed)
        self._cache: dict[str, OrderedDict[Hashable, Any]] = {}
        self._withheld: dict[str, np.ndarray] = {}
        self.secret: bytes | None = None
        """From which a real site draws its imputed values."""
        self.begin(None, 1)

    def begin(self, label: str | None, min_cell: int) -> None:
        """Take up a request, whose figures are added under `label` if hospitals may not be named."""
        self._label, self.min_cell = label, min_cell
        self.hidden: Collection[str] = ()
        """The hospitals that the guard does not let stand alone."""

    def shown_as(self, hospital: str) -> str:
        """The name under which a hospital's figures are counted."""
        return self._label or hospital

    def withheld(self, study: Study) -> np.ndarray:
        """The rows of the table that the guard keeps out of a study."""
        return self._withheld.get(study.json, np.zeros(len(self.table(study).site_codes), bool))

    def withhold(self, study: Study, rows: np.ndarray) -> None:
        if not np.array_equal(rows, self.withheld(study)):
            self._withheld[study.json] = rows
            self._cache.pop("arrays", None)

    def cached(self, kind: str, key: Hashable, make: Callable[[], Cached], most: int = 2) -> Cached:
        """Compute something once. Only the latest few are held, so a long-lived site stays small."""
        held = self._cache.setdefault(kind, OrderedDict())
        if key not in held:
            while len(held) >= most:
                held.popitem(last=False)
            held[key] = make()
        held.move_to_end(key)
        return held[key]

    def _sheet(self, asked: Reading) -> Sheet:
        if self.guarded:
            # Another header line would send a row as names, and new names would uncover hidden columns.
            asked = Reading(asked.columns if self.allowed is None else (), decimal=asked.decimal)
        # What the holder of a file says about it outranks what the analyst supposes.
        reading = Reading(
            **vars(asked) | {name: value for name, value in vars(self.reading).items() if value}
        )
        label = self.name if isinstance(self.data, pd.DataFrame) else ""
        return self.cached("sheet", reading, lambda: read_table(self.data, reading, label=label), most=1)

    def table(self, study: Study) -> Table:
        def prepare() -> Table:
            return filled(Table(self._sheet(study.reading), study, self.name, self.site_column, self.allowed))

        return self.cached("table", study.json, prepare)

    def sources(self, study: Study) -> dict[str, "Source"]:
        sites = [self.name] if self.site_column is None else self.table(study).sites
        if not sites:
            sheet = self.table(study).sheet
            unnamed = f"no row names a site in column {self.site_column}"
            raise sheet.fault(unnamed if len(sheet.frame) else "the table has no rows")
        return {site: Source(site, self, index) for index, site in enumerate(sites)}


@dataclass(frozen=True, eq=False)
class Source:
    """One site's rows."""

    name: str
    node: TableStore
    index: int  # among the node's sites

    @property
    def answers_for_node(self) -> bool:
        """One site of each node answers for them all, so that no small hospital's figures stand alone."""
        return self.index == 0

    @property
    def stands_alone(self) -> bool:
        """Whether its own figures may be given, in a request that has declared them."""
        return self.name not in self.node.hidden


def open_node(
    data: Data,
    name: str | None = None,
    site: str | None = None,
    guarded: bool = False,
    allowed: Iterable[str] | None = None,
    **reading: Any,
) -> dict[str, Source]:
    """The sites of one table: itself, or one for each value of its column `site`.

    A `guarded` table is a real site's. `allowed` hides all other columns.
    """
    name = name or ("data" if isinstance(data, pd.DataFrame) else table_name(data))
    return TableStore(data, name, site, reading_of(**reading), guarded, allowed).sources(Study())


def open_sites(data: Any, site: str | None = None, study: Study | None = None) -> Federation:
    """A federation in this process: one path or DataFrame per site, or tables that have a `site` column."""
    study = study or Study()
    federation = data if isinstance(data, Federation) else LocalFederation(_open_tables(data, site, study))
    known = [*federation.names, *federation.excluded]
    for name in (*study.exclude_sites, *(rule.site for rule in study.rules if rule.site)):
        if not sites_among(known, [name]).any():
            raise InputError(f"there is no site {name}; the sites are {listing(federation.names, 12)}")
    return federation


def _open_tables(data: Any, site: str | None, study: Study) -> dict[str, Source]:
    if not isinstance(site, str | None):
        raise InputError("site is the name of the column that holds each row's site")
    sources: dict[str, Source] = {}
    for name, table in name_tables(data).items():
        found = TableStore(table, name, site, study.reading).sources(study)
        if shared := sorted(found.keys() & sources.keys()):
            raise InputError(
                f"site {shared[0]} has rows in both {sources[shared[0]].node.name} and {name}. "
                "A site's rows must be in one table; without --site each table is a site"
            )
        sources |= found
    return sources


def name_tables(data: Any) -> dict[str, Data]:
    """Each table under its site's name: a dict's key, a file's name, or a DataFrame's place in the list."""
    if isinstance(data, str | os.PathLike | pd.DataFrame):
        data = [data]
    if not isinstance(data, Iterable):
        raise InputError(
            f"data is a path or DataFrame, or a list or dict of them, not a {type(data).__name__}"
        )
    tables = list(data.values() if isinstance(data, Mapping) else data)
    if not tables:
        raise InputError("no tables were given")
    for table in tables:
        check_table(table)
    paths = {
        index: Path(os.path.abspath(t)) for index, t in enumerate(tables) if not isinstance(t, pd.DataFrame)
    }
    for path, count in Counter(path.resolve() for path in paths.values()).items():
        if count > 1:
            raise InputError(f"{path} is given twice, which would count its rows twice")
    if isinstance(data, Mapping):
        return dict(zip(map(str, data), tables, strict=True))
    namings: list[Callable[[Path], str]] = [
        table_name,
        lambda path: path.parent.name,
        lambda path: path.name,
        str,
    ]
    for naming in namings:
        names = [
            naming(paths[index]) if index in paths else f"site {index + 1}" for index in range(len(tables))
        ]
        if len(set(map(key_of, names))) == len(names):
            break
    return dict(zip(names, tables, strict=True))

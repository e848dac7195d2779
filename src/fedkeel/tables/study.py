"""Everything that the analyst asks of the sites' tables, as one value that is saved with the model."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from fedkeel.errors import InputError
from fedkeel.tables.families import FAMILIES
from fedkeel.tables.files import Reading
from fedkeel.tables.files.cells import name_key, tidy
from fedkeel.tables.record import Record

EVERY_COLUMN = "*"
ROW_LOSS, WITHHELD_ROWS = "row-loss", "withheld-rows"


@dataclass(frozen=True)
class Rule:
    """In `column`, at `site` or everywhere, read `old` as `new`, or as missing where `new` is None."""

    column: str
    site: str | None
    old: str
    new: str | None = None

    def __str__(self) -> str:
        column = self.column if self.site is None else f"{self.column}@{self.site}"
        if self.new is None:
            return f"--missing {column}={self.old}"
        return f"--recode {column}:{self.old}={self.new}"


@dataclass(frozen=True)
class Gap:
    """A column whose missing values are imputed. A table may lack it wholly."""

    column: str
    stand_in: str | None = None
    """What fills it until then. With None no row needs it, and with "" it stays missing."""
    levels: tuple[str, ...] = ()
    category: bool = False


@dataclass(frozen=True)
class Study(Record):
    """A formula, and how each site prepares its rows for it. Build one with `Study.of`."""

    formula: str = ""
    family: str | None = None
    where: str | None = None
    rules: tuple[Rule, ...] = ()
    rename: tuple[tuple[str, str], ...] = ()
    accept: tuple[str, ...] = ()
    weights: str | None = None
    event: str | None = None
    site_intercepts: bool = False
    exclude_sites: tuple[str, ...] = ()
    common_with: tuple[str, ...] = ()
    case_sensitive: tuple[str, ...] = ()
    reading: Reading = field(default_factory=Reading)
    format_1: bool = False  # cells mean what they meant when a model of that format was fitted
    firth: bool = False
    missing_as_level: tuple[str, ...] = ()
    imputed: tuple[Gap, ...] = ()
    quadrature: int | None = None
    own_intercepts: bool = False
    """Each site solves for its intercept and keeps it, and under a stated family sets itself aside."""
    kept_levels: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Expressions, each with its levels that are common enough to name. Rows of the others are withheld."""

    @classmethod
    def of(
        cls,
        formula: str = "",
        *,
        family: str | None = None,
        where: str | Iterable[str] | None = None,
        missing: Any = None,
        rename: Any = None,
        recode: Any = None,
        accept: Any = None,
        weights: str | None = None,
        event: Any = None,
        site_intercepts: bool = False,
        exclude_sites: Any = None,
        common_with: Any = None,
        case_sensitive: Any = None,
        missing_as_level: Any = None,
        **reading: Any,
    ) -> Self:
        """A study from users' own forms: each flag's text, a list of such texts, or a dict.

        `missing={"chol": [0, 999]}` is `"chol=0,999"`, and a bare `-99` applies to every column.
        `recode={"sex": {"M": "male"}}` is `"sex:M=male"`. In both, `column@site` limits the rule to one site.
        `rename={"thalch": "thalach"}` is `"thalch=thalach"`. The other keywords are those of `reading_of`.
        """
        if not isinstance(formula, str):
            raise InputError(
                f'the formula comes first, as text such as "y ~ x"; got a {type(formula).__name__}'
            )
        if family not in (None, *FAMILIES):
            raise InputError(f"there is no family {family}; choose from {', '.join(FAMILIES)}")
        if not isinstance(weights, str | None):
            raise InputError("weights is the name of a column that every site's table has")
        if isinstance(where, Mapping) or not all(isinstance(text, str) for text in _listed(where)):
            raise InputError('where is a condition as text, such as "age >= 18", which each site applies')
        if unknown := reading.keys() - {option.name for option in fields(Reading)}:
            raise InputError(f"there is no option {min(unknown)}= for tables; see help(fk.fit)")
        filters = [text.strip() for text in _listed(where) if text.strip()]
        return cls(
            formula=formula,
            family=family,
            where=" and ".join(f"({text})" if len(filters) > 1 else text for text in filters) or None,
            rules=(*_missing_rules(missing), *_recode_rules(recode)),
            rename=tuple(_pairs(rename, "--rename OLD=NEW")),
            accept=names_of(accept),
            weights=weights,
            event=None if event is None else tidy(event),
            site_intercepts=site_intercepts,
            exclude_sites=tuple(map(tidy, _listed(exclude_sites))),
            common_with=tuple(_listed(common_with)),
            case_sensitive=names_of(case_sensitive),
            missing_as_level=names_of(missing_as_level),
            reading=reading_of(**reading),
        )

    def excluding(self, sites: Iterable[str]) -> Self:
        return replace(self, exclude_sites=tuple(dict.fromkeys([*self.exclude_sites, *sites])))

    def accepts(self, name: str, value: str | None = None) -> bool:
        """Whether the analyst has accepted a column as it is, one value in it, or the loss of rows."""
        accepted = set(map(name_key, self.accept))
        return name_key(name) in accepted or name_key(f"{name}={value}") in accepted

    @property
    def where_in_short(self) -> str:
        """The filter as a message quotes it. It may list thousands of patients."""
        where = self.where or ""
        return f'--where "{where[:200]}{"…" * (len(where) > 200)}"'

    def keeps_case(self, column: str) -> bool:
        return name_key(column) in map(name_key, self.case_sensitive)


def reading_of(
    columns: Any = None,
    sheet: str | int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header_line: int | None = None,
) -> Reading:
    """Reading options from users' own forms."""
    return Reading(
        columns=names_of(columns),
        sheet=None if sheet is None else str(sheet),
        separator="\t" if separator in ("tab", "\\t") else separator,
        decimal=decimal,
        encoding=encoding,
        header_line=header_line,
    )


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def names_of(value: Any) -> tuple[str, ...]:
    """Names from a list, or from one text with commas between them."""
    items = _listed(value)
    return tuple(map(tidy, str(items[0]).split(",") if len(items) == 1 else items))


def _assignments(given: Any) -> Iterator[tuple[Any, Any]]:
    """The two sides of each item of a dict, of each pair, or of each part of a text such as `a=1,b=2`."""
    for item in given.items() if isinstance(given, Mapping) else _listed(given):
        if isinstance(item, tuple | list) and len(item) == 2:
            yield item[0], item[1]
        else:
            text = tidy(item)
            for part in re.split(r",(?=[^,=]*=)", text) if text.count("=") > 1 else [text]:
                yield part.rpartition("=")[::2]


def _single(value: Any, form: str) -> str:
    """One name or value, as text. Anything else would match no cell, and the rule would do nothing."""
    if callable(value) or len(_listed(value)) != 1 or isinstance(value, Mapping) or not tidy(value):
        raise InputError(f"{value!r:.60} is not one name or value, as {form} needs")
    return tidy(_listed(value)[0])


def _pairs(given: Any, form: str) -> Iterator[tuple[str, str]]:
    for old, new in _assignments(given):
        if old == "":
            raise InputError(f'"{new}" is not of the form {form}')
        yield _single(old, form), _single(new, form)


def _scope(target: Any) -> tuple[str, str | None]:
    column, _, site = tidy(target).partition("@")
    return column.strip() or EVERY_COLUMN, site.strip() or None


def _missing_rules(missing: Any) -> Iterator[Rule]:
    for column, values in _assignments(missing):
        if isinstance(values, str) and not isinstance(missing, Mapping):
            values = values.split(",")
        for value in [values] if isinstance(values, Mapping) else _listed(values):
            yield Rule(*_scope(column), _single(value, "--missing COLUMN=VALUE or COLUMN@SITE=VALUE"))


def _recode_rules(recode: Any) -> Iterator[Rule]:
    form = "--recode COLUMN:OLD=NEW"
    texts = (str(text).partition(":") for text in _listed(recode))
    declared = (
        recode.items() if isinstance(recode, Mapping) else [(column, pairs) for column, _, pairs in texts]
    )
    for column, pairs in declared:
        if not pairs:
            raise InputError(f'"{column}" is not of the form {form}')
        if isinstance(pairs, Mapping):
            yield from (Rule(*_scope(column), tidy(old)) for old, new in pairs.items() if new is None)
            pairs = {old: new for old, new in pairs.items() if new is not None}
        yield from (Rule(*_scope(column), old, new) for old, new in _pairs(pairs, form))

"""One table under one study: the rows that the study keeps."""

import functools

import numpy as np

from fedkeel.tables.files import RequestError
from fedkeel.tables.flow import EXCLUDED, Flow
from fedkeel.tables.formula import syntax
from fedkeel.tables.site.columns import (
    Levels,
)
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.prepared import PreparedSheet
from fedkeel.tables.site.within import uniform_sites


class Table(PreparedSheet):
    @functools.cached_property
    def eligible(self) -> Rows:
        """The rows of the sites that take part, in the order of the sites."""
        positions = np.flatnonzero((self.site_codes >= 0) & ~self.at_sites(self.study.exclude_sites))
        codes = self.site_codes[positions].astype(np.min_scalar_type(len(self.sites)))  # sorted by radix
        return Rows(self, positions[np.argsort(codes, kind="stable")])

    @functools.cached_property
    def chosen(self) -> Rows:
        """The eligible rows for which the study's filter is known to hold."""
        if self.study.where is None or not len(self.eligible):
            return self.eligible
        if syntax.scaled_in(self.study.where):
            raise RequestError("--where cannot use scale or center, which depend on the rows that it chooses")
        test = self.eligible.value(self.study.where)
        if isinstance(test, Levels) or not np.isin(test.values[~test.missing()], (0, 1)).all():
            raise RequestError(f'{self.study.where_in_short} is not a condition, such as "age >= 18"')
        return Rows(self, self.eligible.positions[test.values == 1])

    @functools.cached_property
    def _gaps(self) -> dict[str, np.ndarray]:
        """For each needed column with a missing value, the chosen rows that lack it."""
        lacking = ((name, self.column(name).missing()) for name in self.needed if len(self.eligible))
        gaps = ((name, mask[self.chosen.positions]) for name, mask in lacking if mask.any())
        return {name: self.chosen.positions[mask] for name, mask in gaps}

    @functools.cached_property
    def complete(self) -> Rows:
        """The rows to use: chosen, complete, of common levels, and at no site that is set aside."""
        rows = self._of_common_levels
        return (
            Rows(self, rows.positions[~self.at_sites(self._aside)[rows.positions]]) if self._aside else rows
        )

    @functools.cached_property
    def _aside(self) -> tuple[str, ...]:
        by_itself = self.study.own_intercepts and self.study.family
        return uniform_sites(self._of_common_levels, self.formula.outcome.code) if by_itself else ()

    @functools.cached_property
    def _of_common_levels(self) -> Rows:
        rows = self._with_values
        for code, levels in self.study.kept_levels:
            if len(rows):
                column = rows.category(code)
                rows = Rows(self, rows.positions[column.per_row(column.among(levels), False)])
        return rows

    @functools.cached_property
    def _with_values(self) -> Rows:
        if not self._gaps:
            return self.chosen
        keep = np.ones(len(self.site_codes), bool)
        for positions in self._gaps.values():
            keep[positions] = False
        return Rows(self, self.chosen.positions[keep[self.chosen.positions]])

    def flows(self) -> tuple[Flow, ...]:
        read = self.per_site(np.arange(len(self.site_codes)))
        eligible, chosen, used = (
            self.per_site(r.positions) for r in (self.eligible, self.chosen, self._with_values)
        )
        gaps = {name: self.per_site(positions) for name, positions in self._gaps.items()}
        return tuple(
            Flow(
                site=site,
                read=read[i],
                filtered=eligible[i] - chosen[i],
                missing=chosen[i] - used[i],
                used=used[i] * (site not in self._aside),
                missing_by={name: counts[i] for name, counts in gaps.items() if counts[i]},
                set_aside="" if eligible[i] else EXCLUDED,
            )
            for i, site in enumerate(self.sites)
        )

"""Whether new columns, with all those released before, would expose a patient, and what is to blame."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedkeel.privacy.leverage import EXPOSED, Part, leverage
from fedkeel.privacy.limits import Refusal
from fedkeel.privacy.pool import Pool, Pooling
from fedkeel.tables.disclosure import WITHIN
from fedkeel.tables.guard.memory import COMMON, ReleaseMemory, Summed

MOST_COLUMNS = 3000
"""Their cross-products then take 288 MB in a secure sum."""
NOTABLE = 0.25
"""The share of the most blamed column's part from which another is named too."""


class Exposure(NamedTuple):
    new: list[Summed]
    """The columns offered, less those that had been released."""
    here: np.ndarray
    """Whether each patient of this site is exposed."""
    variables: Collection[str] = ()
    """Those of which some patient's value would be exposed, at any site. `COMMON` stands for all."""
    terms: Sequence[str] = ()
    earlier: str = ""
    """The earlier request that has most to do with it."""
    other_rows: bool = False
    """Whether an exposed patient is in only one of that request and this."""


def exposure(
    pool: Pool, memory: ReleaseMemory, offered: list[Summed], variables: Mapping[str, str]
) -> Pooling[Exposure]:
    """Earlier summaries of the columns that the request sums count too. `variables` names those."""
    earlier = yield from _earlier(pool, memory, {COMMON, *variables})
    variables = {**{part.variable: part.variable for part in earlier}, **variables}
    everything = yield from _without_repeats(pool, memory, [*earlier, *offered])
    earlier, new = everything[: len(earlier)], [part for part in everything[len(earlier) :] if part.terms]
    if not new:
        return Exposure([], np.zeros(len(memory), bool))
    by_variable: dict[str, list[Summed]] = {COMMON: []}
    for part in (*earlier, *new):
        by_variable.setdefault(variables.get(part.variable, COMMON), []).append(part)
    common = by_variable.pop(COMMON)
    if sum(len(part.terms) for part in common) > MOST_COLUMNS:
        raise Refusal(
            f"with earlier requests it has over {MOST_COLUMNS:,} different columns, more than can be "
            "checked; use fewer terms"
        )
    blocks = {variable: _matrix(parts, len(memory)) for variable, parts in by_variable.items()}
    found = yield from leverage(pool, _matrix(common, len(memory)), _own_parts(common), blocks)
    exposed = {name: values > EXPOSED for name, values in (found.blocks | {COMMON: found.common}).items()}
    here = np.any(list(exposed.values()), axis=0)
    counts = {name: int(mask.sum()) for name, mask in exposed.items()}
    differs = np.array([here[np.setxor1d(p.patients, offered[0].patients)].sum() for p in earlier], int)
    counts, blame, differs = yield from pool.total((counts, found.blame, differs))
    if not (at_fault := [name for name, count in counts.items() if count]):
        return Exposure(new, here)

    owners = [(part, term) for part in common for term in part.terms]
    blamed = [owners[j] for j in np.argsort(-blame, kind="stable") if blame[j] > NOTABLE * blame.max()]
    terms = [term for part, term in blamed if part.request == offered[0].request]
    suspects = [part.request for part, _ in blamed] or [
        part.request
        for part, count in zip(earlier, differs, strict=True)
        if count and part.variable in (COMMON, *at_fault)
    ][::-1]
    suspects += [part.request for part in reversed(earlier) if part.variable in at_fault and part.variable]
    places = {part.request: place for place, part in enumerate(earlier)}
    place = next((places[request] for request in suspects if request in places), None)
    cause = ("", False) if place is None else (earlier[place].label, bool(differs[place]))
    return Exposure(new, here, at_fault, list(dict.fromkeys(terms)), *cause)


def _earlier(pool: Pool, memory: ReleaseMemory, variables: Collection[str]) -> Pooling[list[Summed]]:
    """What any site remembers, in one order. A site that had no part in a request has zeros for it."""
    own = {
        (part.request, part.variable, part.label, len(part.terms)): part
        for release in memory.releases
        for part in release.summed
        if part.variable in variables or part.variable.partition(WITHIN)[0] in variables
    }
    known = yield from pool.total(Counter(own.keys()))
    return [
        own.get(key) or Summed(*key[:3], [""] * key[3], np.zeros(0, np.intp), np.zeros((0, key[3])), {})
        for key in sorted(known)
    ]


def _without_repeats(pool: Pool, memory: ReleaseMemory, parts: list[Summed]) -> Pooling[list[Summed]]:
    """Columns are the same at every site if the sums of the sites' secret hashes of them are."""

    def mark(part: Summed, column: np.ndarray) -> int:
        order = np.argsort(part.patients[column != 0])
        content = part.patients[column != 0][order], column[column != 0][order].astype(float)
        return int.from_bytes(
            memory.keyed(b"".join(map(np.ndarray.tobytes, content)) + repr(sorted(part.apart)).encode())[:5]
        )

    marks = yield from pool.total([np.array([mark(p, column) for column in p.values.T], int) for p in parts])
    seen: set[tuple[str, int]] = set()
    kept = []
    for part, totals in zip(parts, marks, strict=True):
        columns = []
        for place, total in enumerate(totals.tolist()):
            if (part.variable, total) not in seen:
                seen.add((part.variable, total))
                columns.append(place)
        kept.append(part if len(columns) == len(totals) else part.only(np.array(columns, np.intp)))
    return kept


def _matrix(parts: Sequence[Summed], patients: int) -> np.ndarray:
    matrix, start = np.zeros((patients, sum(len(part.terms) for part in parts)), order="F"), 0
    for part in parts:
        matrix[part.patients, start : start + len(part.terms)] = part.values
        start += len(part.terms)
    return matrix


def _own_parts(parts: Sequence[Summed]) -> list[Part]:
    rows: dict[str, np.ndarray] = {}
    columns: dict[str, list[int]] = {}
    start = 0
    for part in parts:
        for hospital, patients in part.apart.items():
            rows[hospital] = np.union1d(rows.get(hospital, patients), patients)
            columns.setdefault(hospital, []).extend(range(start, start + len(part.terms)))
        start += len(part.terms)
    return [(rows[hospital], np.array(columns[hospital], np.intp)) for hospital in rows]

"""Whether sums of single variables over sets of rows, as in a baseline table, would expose a patient."""

from collections.abc import Mapping

import numpy as np

from fedkeel.privacy.pool import Pool, Pooling
from fedkeel.tables.guard.exposure import exposure
from fedkeel.tables.guard.memory import COMMON, ReleaseMemory, Summed
from fedkeel.tables.guard.names import aliases_of, label_of, variable_key
from fedkeel.tables.site.source import TableStore
from fedkeel.tables.study import Study


def exposing_variables(
    pool: Pool, memory: ReleaseMemory, store: TableStore, study: Study, sets: Mapping[str, np.ndarray]
) -> Pooling[tuple[list[str], list[Summed]]]:
    """The variables whose sums over these sets would expose a patient, and the sets that are new."""
    if not sets:
        return [], []
    patients, request = memory.numbers(store.table(study).sheet), pool.context.hex()[:16]
    aliases = aliases_of(study, sets)
    offered, label = [], label_of(study.formula or "describe", study)
    for name, members in sets.items():
        held, terms = members.any(axis=1), [name] * members.shape[1]
        offered.append(
            Summed(request, aliases[variable_key(name)], label, terms, patients[held], members[held], {})
        )
    found = yield from exposure(pool, memory, offered, aliases)
    at_fault = set(found.variables)
    return [name for name in sets if {aliases[variable_key(name)], COMMON} & at_fault], found.new

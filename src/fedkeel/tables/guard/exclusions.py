"""Leaving hospitals out by name, which must not show a site's own figures by subtraction."""

import numpy as np

from fedkeel.privacy.limits import Refusal
from fedkeel.privacy.pool import Pool
from fedkeel.tables.guard.memory import ReleaseMemory
from fedkeel.tables.site.prepared import sites_among
from fedkeel.tables.study import Study


def excluded(pool: Pool, study: Study) -> list[str]:
    hospitals = [hospital for held in pool.hospitals.values() for hospital in held]
    return (
        sorted(np.array(hospitals)[sites_among(hospitals, study.exclude_sites)].tolist())
        if study.exclude_sites
        else []
    )


def check_exclusions(pool: Pool, memory: ReleaseMemory, study: Study) -> None:
    """Hospitals that have been left out of the same requests cannot be told apart by subtraction."""
    lists = {frozenset(each.excluded) for each in memory.releases} | {frozenset(excluded(pool, study))}
    if not pool.secure or pool.own_limits.own_figures or lists == {frozenset()}:
        return
    alike: dict[tuple[bool, ...], set[str]] = {}
    for site, hospitals in pool.hospitals.items():
        for hospital in hospitals:
            alike.setdefault(tuple(hospital in each for each in lists), set()).add(site)
    if any(sites == {pool.name} and not all(left_out) for left_out, sites in alike.items()):
        raise Refusal(
            "sums with and without it would show its own figures; leave out the same sites as before, or "
            "ask it to join with --own-figures"
        )

"""`--dry-run`: what the sites would refuse, and why."""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedkeel.tables.foresight import Foreseen
    from fedkeel.tables.study import Study


def report_dry_run(federation: Any, study: "Study", foreseen: "Foreseen", as_json: bool) -> int:
    """Print the sites' answer, and return the exit status."""
    from fedkeel.tables.flow import listing
    from fedkeel.tables.foresight import WHOLE

    sites = list(federation.hospitals)
    excluded = list(dict.fromkeys([*federation.excluded, *study.exclude_sites]))
    by_site: dict[str, list[str]] = {}
    for name, refusal in foreseen.items():
        for site, own in refusal.reasons.items():
            by_site.setdefault(site, []).extend(f"{name}: " * bool(name) + reason for reason in own)
    if as_json:
        extras = {name: "; ".join(refusal.causes) for name, refusal in foreseen.items() if name != WHOLE}
        record = {"sites": sites, "refusals": by_site, "refused": extras, "excluded_sites": excluded}
        print(json.dumps(record | {"secure_sums": federation.secure_sums, "error": None}, indent=2))
        return 2 if foreseen else 0

    alike: dict[tuple[str, ...], list[str]] = {}  # the sites of a secure sum speak with one voice
    for site in sites:
        alike.setdefault(tuple(by_site.get(site, ())), []).append(site)
    for reasons, names in alike.items():
        print(f"{listing(names)}: {'refuse' if reasons else 'accept'}{'s' * (len(names) == 1)}")
        for reason in reasons:
            print(f"  {reason}")
    if excluded:
        print(f"Left out by --exclude-site: {', '.join(excluded)}.")
    if foreseen and WHOLE not in foreseen:
        print(f"The fit would be given, without {listing(list(foreseen))}.")
    else:
        print(f"{len(by_site)} of {len(sites)} sites would refuse.")
    print("Nothing was fitted, and the sites remember nothing of this.")
    return 2 if foreseen else 0

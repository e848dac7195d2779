"""`--dry-run`: which sites would refuse a study, and why."""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedkeel.tables.study import Study


def report_dry_run(federation: Any, study: "Study", as_json: bool) -> int:
    """Print each site's answer, and return the exit status."""
    from fedkeel.deploy.analyst.session import Refused
    from fedkeel.tables.agree.agreement import foresee

    reasons, error = {}, None
    try:
        foresee(federation, study)
    except Refused as refused:
        reasons = refused.reasons
    if error is not None and not reasons:
        raise error
    sites = list(federation.hospitals)
    excluded = list(dict.fromkeys([*federation.excluded, *study.exclude_sites]))
    if as_json:
        fault = None if error is None else str(error)
        record = {"sites": sites, "refusals": reasons, "excluded_sites": excluded, "error": fault}
        print(json.dumps(record, indent=2))
    else:
        _print(sites, reasons, excluded, error)
    return 2 if reasons else 0


def _print(sites: list[str], reasons: dict[str, list[str]], excluded: list[str], error: object) -> None:
    others = "accepts" if error is None else "has not refused"
    for site in sites:
        print(f"{site}: {'refuses' if site in reasons else others}")
        for reason in reasons.get(site, ()):
            print(f"  {reason}")
    if excluded:
        print(f"Left out by --exclude-site: {', '.join(excluded)}.")
    print(f"{len(reasons)} of {len(sites)} sites would refuse. Nothing was fitted.")
    if error is not None:
        print(f"Without them the study also stops: {error}")
    if reasons:
        print(
            "Ways forward: a simpler model; sites that join with other limits; small hospitals that join "
            "as one site; or --exclude-site, which changes the population studied."
        )

"""Finding every site that would refuse a study, without fitting it."""

from collections.abc import Callable

from fedkeel.deploy.federation import RemoteFederation
from fedkeel.deploy.roll_call import Refused
from fedkeel.errors import InputError


def refusals(
    federation: RemoteFederation, begin: Callable[[RemoteFederation], object]
) -> tuple[dict[str, list[str]], InputError | None]:
    """Each refusing site's reasons, and the fault that the other sites then met, if any.

    `begin` holds the study's first exchanges. Some refusals come only once the levels are agreed, so it is
    repeated without the sites that have refused until none does.
    """
    reasons: dict[str, list[str]] = {}
    while len(reasons) < len(federation.hospitals):
        try:
            begin(federation.without(reasons) if reasons else federation)
            break
        except Refused as refused:
            reasons |= refused.reasons
        except InputError as error:
            return reasons, error
    return {site: reasons[site] for site in federation.hospitals if site in reasons}, None

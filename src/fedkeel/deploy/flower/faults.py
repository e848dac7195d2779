"""What a failed call to the coordinator means, in words for whoever can mend it."""

import ssl

import httpx

# OpenSSL's codes for why a certificate failed.
NOT_YET_VALID, EXPIRED = 9, 10


def certificate_fault(error: BaseException | None, address: str, credential: str) -> str | None:
    """Why the server did not prove that it is the coordinator, if that is what went wrong."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    if error.verify_code == EXPIRED:
        return (
            f"the certificate of {address} has expired. If this machine's date is right, "
            "the coordinator must create a new federation"
        )
    if error.verify_code == NOT_YET_VALID:
        return f"the certificate of {address} is not valid yet; check the date here and at the coordinator"
    return (
        f"the server at {address} is not the federation that this {credential} is for "
        f"({error.verify_message}); a proxy that inspects TLS must let this address through unopened"
    )


def network_fault(error: httpx.HTTPError) -> str:
    match error:
        case httpx.ProxyError():
            return f"the proxy answered {error}"
        case httpx.HTTPStatusError(response=response):
            return f"the answer was {response.status_code} {response.reason_phrase}"
        case httpx.TimeoutException():
            return "the network timed out"
        case httpx.ConnectError() if "SSL" not in str(error) and "reset" not in str(error):
            return f"no connection could be made: {error}"
    return f"the connection was dropped: {error}" if str(error) else "the connection was dropped"


def passes(error: httpx.HTTPError) -> bool:
    """Whether the same call may succeed later, as it was not the coordinator that declined it."""
    if not isinstance(error, httpx.HTTPStatusError):
        return True
    status = error.response.status_code
    return status >= httpx.codes.INTERNAL_SERVER_ERROR or status in (
        httpx.codes.REQUEST_TIMEOUT,
        httpx.codes.TOO_MANY_REQUESTS,
    )

"""Creating a federation's folder, with its certificates and credentials, and inviting sites to it."""

import hashlib
import ipaddress
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedkeel.deploy.credentials import Invitation, Pass, Roster, file_name, split_address, write_private
from fedkeel.errors import InputError

VALID_YEARS = 10
PEM = serialization.Encoding.PEM


def create(folder: Path, sites: Sequence[str], address: str) -> list[Path]:
    """Lay out a federation that sites reach at `address` (HOST:PORT), and return their invitations."""
    host, _ = split_address(address)
    _check_names(sites, taken=[])
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty; name a new folder, or add sites with `federation invite`")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / "invitations").mkdir()

    # The authority's key signs once and is not kept, so nobody can later issue a second certificate.
    authority_key, server_key = _new_key(), _new_key()
    authority = _certificate(authority_key, authority_key, host=None)
    write_private(folder / "server.pem", _certificate(server_key, authority_key, host))
    write_private(folder / "server.key", _private_text(server_key))

    token = secrets.token_urlsafe(32)
    Pass(address, authority, token).write(folder / Pass.FILE)
    token_hash = hashlib.sha256(token.encode()).hexdigest()
    Roster(address, authority, token_hash, sites={}).write(folder / Roster.FILE)
    return invite(folder, sites)


def invite(folder: Path, sites: Sequence[str]) -> list[Path]:
    """Add sites to a federation and return their invitations. It admits them from its next start."""
    roster = Roster.read(folder / Roster.FILE)
    _check_names(sites, taken=list(roster.sites))
    invitations = [folder / "invitations" / file_name(f"{site}.json") for site in sites]
    invited = len(roster.sites) + len(sites)
    for site, path in zip(sites, invitations, strict=True):
        key = _new_key()
        Invitation(roster.address, roster.authority, site, _private_text(key), invited).write(path)
        public = key.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
        roster.sites[site] = public.decode()
    roster.write(folder / Roster.FILE)
    return invitations


def withdraw(folder: Path, site: str) -> None:
    roster = Roster.read(folder / Roster.FILE)
    if roster.sites.pop(site, None) is None:
        raise InputError(f"there is no site {site}; the sites are {', '.join(roster.sites)}")
    roster.write(folder / Roster.FILE)


def _check_names(sites: Sequence[str], taken: list[str]) -> None:
    if not sites:
        raise InputError("name at least one site to invite")
    seen = {site.casefold() for site in taken}
    for site in sites:
        if not (site.strip(" .") and site.isprintable() and len(file_name(site)) <= 200):  # it names a file
            raise InputError(f"{site!r} cannot name a site; use a short, printable name")
        if site.casefold() in seen:
            raise InputError(f"there is already a site named {site}; give each site a name of its own")
        seen.add(site.casefold())


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _private_text(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()


def _certificate(
    key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, host: str | None
) -> str:
    """The server's certificate for `host`, or the authority's own if there is no host."""

    def name(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    now = datetime.now(UTC)
    builder = (
        x509.CertificateBuilder()
        .subject_name(name("fedkeel federation" if host is None else "fedkeel coordinator"))
        .issuer_name(name("fedkeel federation"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=365 * VALID_YEARS))
        .add_extension(x509.BasicConstraints(ca=host is None, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    if host is None:
        signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
        builder = builder.add_extension(signs_certificates, critical=True)
    else:
        builder = builder.add_extension(x509.SubjectAlternativeName([_general_name(host)]), critical=False)
    return builder.sign(signer, hashes.SHA256()).public_bytes(PEM).decode()


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())

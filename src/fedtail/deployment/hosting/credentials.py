"""The server's certificate, and the keys that sites prove themselves with.

`deploy init` makes a certificate authority, signs the server's certificate for five years, and
throws the authority's key away. To renew the certificate or to use your organisation's, replace the
three files in `deployment/tls`, and the `authority` in each site's file.
"""

import base64
import hashlib
import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedtail import files
from fedtail.deployment.hosting.environment import AUTHORITY, CERTIFICATE, SERVER_KEY
from fedtail.deployment.signing_keys import read_private_key
from fedtail.errors import FedtailError

_VALID = timedelta(days=5 * 365)
#: Certificates start this much earlier, for machines whose clocks are behind.
_CLOCK_MARGIN = timedelta(days=1)


@dataclass(frozen=True)
class PublicKey:
    """A site's public key in OpenSSH's form, and the name that follows it there."""

    key: str
    site: str

    @property
    def line(self) -> str:
        return f"{self.key} {self.site}\n"

    @property
    def pem(self) -> bytes:
        """The form in which a node presents the key."""
        key = serialization.load_ssh_public_key(self.key.encode())
        return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)

    @property
    def fingerprint(self) -> str:
        """A hash for people to compare, as `ssh-keygen -l` shows it."""
        digest = hashlib.sha256(base64.b64decode(self.key.split()[1])).digest()
        return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")


def write_certificates(folder: Path, host: str) -> None:
    """Write a certificate for a host, its key, and the authority that vouches for it.

    The authority's own key is thrown away, so it can never vouch for anything else.
    """
    authority_key, server_key = _new_key(), _new_key()
    may_sign_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    authority = (
        _draft("fedtail authority", authority_key, authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(may_sign_certificates, critical=True)
        .sign(authority_key, hashes.SHA384())
    )
    certificate = (
        _draft("fedtail server", server_key, authority_key)
        .add_extension(x509.SubjectAlternativeName([_host_name(host)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .sign(authority_key, hashes.SHA384())
    )
    files.make_folder(folder)
    files.write(folder / SERVER_KEY, _private_bytes(server_key, PrivateFormat.PKCS8))
    files.write(folder / CERTIFICATE, certificate.public_bytes(Encoding.PEM), shared=True)
    files.write(folder / AUTHORITY, authority.public_bytes(Encoding.PEM), shared=True)


def check_authority(text: str, path: Path) -> None:
    """Raise unless the `authority` in a site's file is one or more certificates."""
    try:
        x509.load_pem_x509_certificates(text.encode("ascii"))
    except ValueError:
        raise FedtailError(
            f"`authority` in {path} is not a certificate. It must hold the whole text of one, from "
            "its BEGIN line to its END line."
        ) from None


def make_site_key(path: Path, site: str) -> PublicKey:
    """Write a private key unless there is one, and return its public half."""
    if not path.exists():
        files.write(path, _private_bytes(_new_key(), PrivateFormat.OpenSSH))
    return PublicKey(_public_text(read_site_key(path).public_key()), site)


def read_site_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Return a site's private key."""
    key = read_private_key(path)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise FedtailError(f"{path} is not an OpenSSH ECDSA private key without a passphrase.")
    return key


def read_public_key(path: Path) -> PublicKey:
    """Return the key in a file from `deploy key` or `ssh-keygen`."""
    try:
        first_line, *_ = path.read_text(encoding="utf-8-sig").strip().splitlines()
        kind, encoded, *comment = first_line.strip().split(maxsplit=2)
        key = serialization.load_ssh_public_key(f"{kind} {encoded}".encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise FedtailError(
            f"{path} is not an ECDSA public key. It should be the .pub file that fedtail deploy "
            "key wrote, saved as UTF-8. A private key must never leave its site."
        )
    return PublicKey(_public_text(key), "".join(comment))


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _private_bytes(key: ec.EllipticCurvePrivateKey, form: PrivateFormat) -> bytes:
    return key.private_bytes(Encoding.PEM, form, serialization.NoEncryption())


def _public_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def _draft(
    name: str, key: ec.EllipticCurvePrivateKey, authority_key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=fedtail authority"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_MARGIN)
        .not_valid_after(now + _VALID)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(signer, critical=False)
    )


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())

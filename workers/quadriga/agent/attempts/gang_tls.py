"""Makes the certificate with which the trainers of one attempt know each other.

Every rank's agent derives the same authority from the attempt's secret. So no trainer needs the
worker's key, and no other job can join the gang.
"""

import hashlib
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from quadriga.v1.trainer_pb2 import GangTls
from quadriga.wire.security.credentials import write_private

URI_PREFIX = "spiffe://quadriga/gang/"
# The secret serves one attempt, however long that lasts and whatever its hosts' clocks say.
_VALIDITY = timedelta(days=3650)


def write_gang_tls(secret: bytes, folder: Path) -> GangTls:
    # 248 bits are always less than the curve's order.
    scalar = int.from_bytes(hashlib.sha256(secret).digest()[:31]) + 1
    authority = ec.derive_private_key(scalar, ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    is_authority = x509.BasicConstraints(ca=True, path_length=0)
    uri = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(f"{URI_PREFIX}trainer")])
    pem = serialization.Encoding.PEM
    texts = {
        "gang.crt": _sign("trainer", key, uri, authority).public_bytes(pem),
        "gang.key": key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
        "gang-ca.crt": _sign("gang", authority, is_authority, authority).public_bytes(pem),
    }
    for name, text in texts.items():
        write_private(folder / name, text.decode())
    certificate_file, key_file, ca_file = (str(folder / name) for name in texts)
    return GangTls(
        certificate_file=certificate_file,
        key_file=key_file,
        ca_file=ca_file,
        peer_uri_prefix=URI_PREFIX,
    )


def _sign(
    subject: str,
    key: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
    authority: ec.EllipticCurvePrivateKey,
) -> x509.Certificate:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(_name(subject))
        .issuer_name(_name("gang"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _VALIDITY)
        .not_valid_after(now + _VALIDITY)
        .add_extension(extension, critical=True)
        .sign(authority, hashes.SHA256())
    )


def _name(title: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"Quadriga {title}")])

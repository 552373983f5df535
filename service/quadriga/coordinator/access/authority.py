"""Signs a cluster's certificates with its own authority. Nothing here touches a file."""

import ipaddress
import re
import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from quadriga.wire.errors import InputError
from quadriga.wire.security.server_certificate import WORKER_NAME, WORKER_URI

Key = ec.EllipticCurvePrivateKey

AUTHORITY_LIFE = timedelta(days=3650)
# This is the longest validity that Apple's browsers accept.
CERTIFICATE_LIFE = timedelta(days=824)
# Certificates start this early, so that hosts whose clocks are behind accept them.
_BACKDATING = timedelta(hours=1)
_HOST_NAME = re.compile(r"(\*\.)?(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")


class Authority(NamedTuple):
    certificate: x509.Certificate
    key: Key

    def certify_coordinator(
        self, key: Key, hosts: Sequence[str], now: datetime
    ) -> x509.Certificate:
        names = [_general_name(host) for host in hosts]
        return self._certify("coordinator", key, names, [ExtendedKeyUsageOID.SERVER_AUTH], now)

    def certify_worker(self, key: Key, now: datetime) -> x509.Certificate:
        """Leaves out the coordinator's names, so that a worker cannot pose as the coordinator."""
        names = [x509.DNSName(WORKER_NAME), x509.UniformResourceIdentifier(WORKER_URI)]
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        return self._certify("worker", key, names, uses, now)

    def _certify(
        self,
        title: str,
        key: Key,
        names: Sequence[x509.GeneralName],
        uses: Sequence[x509.ObjectIdentifier],
        now: datetime,
    ) -> x509.Certificate:
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return (
            _draft(_name(title), key, now, CERTIFICATE_LIFE, is_authority=False)
            .issuer_name(self.certificate.subject)
            .add_extension(signer, critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .sign(self.key, hashes.SHA256())
        )


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def new_authority(key: Key, now: datetime) -> Authority:
    # The name is unique, so that one trust store can hold the authorities of several clusters.
    name = _name(f"authority {secrets.token_hex(4)}")
    draft = _draft(name, key, now, AUTHORITY_LIFE, is_authority=True)
    return Authority(draft.issuer_name(name).sign(key, hashes.SHA256()), key)


def parse_host(text: str) -> str:
    """Returns a host name or an address as a certificate spells it. Raises InputError."""
    try:
        address = ipaddress.ip_address(text.strip().strip("[]"))
    except ValueError:
        host = text.strip().lower().removesuffix(".")
        if host != WORKER_NAME and len(host) <= 253 and _HOST_NAME.fullmatch(host):
            return host
    else:
        if not address.is_unspecified and "%" not in text:
            return str(address)
    raise InputError(
        f"--host is {text!r}. Give an ASCII name or an address at which others reach the "
        "coordinator, without a port. Repeat --host for several."
    )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _name(title: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"Quadriga {title}")])


def _draft(
    subject: x509.Name, key: Key, now: datetime, life: timedelta, *, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _BACKDATING)
        .not_valid_after(now + life)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )

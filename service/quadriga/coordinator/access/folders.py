"""Makes a cluster's credentials folders. It adds what is missing, and never replaces a key."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization

from quadriga.coordinator.access.authority import Authority, Key, new_authority, new_key, parse_host
from quadriga.coordinator.access.tokens import (
    FIRST_TOKENS_FILE,
    Token,
    first_tokens_text,
    read_first_tokens,
)
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import (
    CA_FILE,
    CERTIFICATE_FILE,
    KEY_FILE,
    TOKEN_FILE,
    read_text,
    write_private,
)
from quadriga.wire.security.server_certificate import names_in, read_certificate
from quadriga.wire.security.tokens import Role, new_token, token_hash

AUTHORITY, COORDINATOR = "authority", "coordinator"
CA_KEY_FILE = "ca.key"
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Secured:
    hosts: tuple[str, ...]
    expiry: datetime
    written: list[Path]


def secure(root: Path, hosts: Sequence[str], now: datetime, *, renew: bool = False) -> Secured:
    """Adds what is missing. `renew` signs new certificates for the same keys. Raises InputError."""
    try:
        return _Folders(root, now).complete([parse_host(host) for host in hosts], renew)
    except OSError as error:
        raise InputError(f"Cannot write in {root}: {error.strerror}. Give another.") from None


class _Folders:
    def __init__(self, root: Path, now: datetime) -> None:
        self._root, self._now = root, now
        self._written: list[Path] = []

    def complete(self, hosts: list[str], renew: bool) -> Secured:
        all_hosts = self._all_hosts(hosts, renew)
        authority = self._authority(renew)
        coordinator = self._certify(
            COORDINATOR, renew, lambda key: authority.certify_coordinator(key, all_hosts, self._now)
        )
        worker = self._certify(
            Role.WORKER, renew, lambda key: authority.certify_worker(key, self._now)
        )
        for name in (COORDINATOR, *Role):
            if not (file := self._root / name / CA_FILE).exists():
                self._write(file, _pem(authority.certificate))
        self._add_first_tokens()
        expiry = min(c.not_valid_after_utc for c in (coordinator, worker, authority.certificate))
        return Secured(names_in(coordinator), expiry, self._written)

    def _all_hosts(self, hosts: list[str], renew: bool) -> list[str]:
        file = self._root / COORDINATOR / CERTIFICATE_FILE
        if not file.exists():
            return list(dict.fromkeys([*hosts, *LOOPBACK_HOSTS]))
        present = names_in(read_certificate(file))
        added = [host for host in dict.fromkeys(hosts) if host not in present]
        if added and not renew:
            raise InputError(f"{file} exists and is not for {', '.join(added)}. Add --renew.")
        return [*added, *present]

    def _authority(self, renew: bool) -> Authority:
        file, key_file = self._root / AUTHORITY / CA_FILE, self._root / AUTHORITY / CA_KEY_FILE
        if file.exists() and key_file.exists():
            return Authority(read_certificate(file), self._key(key_file))
        if renew or any((self._root / name / CA_FILE).exists() for name in (COORDINATOR, *Role)):
            raise InputError(
                f"{file.parent} lacks {CA_FILE} or {CA_KEY_FILE}, so nothing can be signed for "
                "this cluster. Put them back, or make new credentials in another folder."
            )
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        authority = new_authority(self._key(key_file), self._now)
        self._write(file, _pem(authority.certificate))
        return authority

    def _certify(
        self, name: str, renew: bool, sign: Callable[[Key], x509.Certificate]
    ) -> x509.Certificate:
        file = self._root / name / CERTIFICATE_FILE
        key = self._key(file.with_name(KEY_FILE))
        if renew or not file.exists() or read_certificate(file).public_key() != key.public_key():
            self._write(file, _pem(sign(key)))
        return read_certificate(file)

    def _key(self, file: Path) -> Key:
        if not file.exists():
            pem = new_key().private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            )
            self._write(file, pem.decode())
        text = read_text(file)
        try:
            key = serialization.load_pem_private_key(text.encode(), password=None)
        except (ValueError, TypeError):
            key = None
        if not isinstance(key, Key):
            raise InputError(f"{file} is not a key that `quadriga secure` made. Put that one back.")
        return key

    def _add_first_tokens(self) -> None:
        hashes_file = self._root / COORDINATOR / FIRST_TOKENS_FILE
        known = read_first_tokens(hashes_file) if hashes_file.exists() else []
        added = []
        for role in Role:
            if not (file := self._root / role / TOKEN_FILE).exists():
                self._write(file, new_token())
            sha256 = token_hash(read_text(file).strip())
            if all(token.sha256 != sha256 for token in known):
                added.append(Token(sha256, role.value, role, round(self._now.timestamp())))
        if added:
            self._write(hashes_file, first_tokens_text([*known, *added]))

    def _write(self, file: Path, text: str) -> None:
        write_private(file, text)
        self._written.append(file)


def _pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode()

"""What a caller needs to reach a secured coordinator: a token, and the CA to trust."""

import os
import ssl
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from quadriga.wire.errors import InputError
from quadriga.wire.security.tokens import has_token_shape

FOLDER_VARIABLE = "QUADRIGA_CREDENTIALS"
TOKEN_VARIABLE = "QUADRIGA_TOKEN"
CA_VARIABLE = "QUADRIGA_CA"
CREDENTIAL_VARIABLES = (FOLDER_VARIABLE, TOKEN_VARIABLE, CA_VARIABLE)

# The files of a credentials folder.
CA_FILE, TOKEN_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.crt", "token", "tls.crt", "tls.key"


@dataclass(frozen=True)
class Credentials:
    token: str = field(default="", repr=False)
    # In PEM. Without it, the public authorities are trusted.
    ca: str = field(default="", repr=False)


NO_CREDENTIALS = Credentials()


def find_credentials(
    folder: Path | str | None = None,
    token: str | None = None,
    ca: Path | str | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Credentials:
    """Prefers a token or CA to a folder's, and arguments to variables. Raises InputError."""
    given = _gather(folder, token, ca)
    if given.token and given.ca:
        return given
    inherited = _gather(
        None if folder else environ.get(FOLDER_VARIABLE),
        None if given.token else environ.get(TOKEN_VARIABLE),
        None if given.ca else environ.get(CA_VARIABLE),
    )
    return Credentials(given.token or inherited.token, given.ca or inherited.ca)


def credentials_folder(folder: Path | str) -> Path:
    """Returns the folder's absolute path. Raises InputError if it holds no credentials."""
    path = Path(folder).expanduser().absolute()
    try:
        names = {entry.name for entry in path.iterdir()}
    except OSError as error:
        raise _unreadable(f"the credentials folder {path}", error) from None
    if not names & {CA_FILE, TOKEN_FILE}:
        raise InputError(
            f"{path} holds neither {CA_FILE} nor {TOKEN_FILE}. Give one of the folders inside "
            "what `quadriga secure` made: coordinator, worker, admin, user or viewer."
        )
    return path


def read_text(file: Path) -> str:
    """Reads a file that may be secret. Raises InputError, which never quotes its contents."""
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise _unreadable(str(file), error) from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def read_ca(file: Path) -> str:
    """Reads a certificate authority in PEM form. Raises InputError."""
    text = read_text(file)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, TypeError, ValueError):
        raise InputError(
            f"{file} is no certificate in PEM form. Use the {CA_FILE} that `quadriga secure` made."
        ) from None
    return text


def write_private(file: Path, text: str) -> None:
    """Atomically writes a file that only its owner can read. Raises OSError."""
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file.parent, prefix=".", delete=False) as draft:
        draft.write(text)
    Path(draft.name).replace(file)


def _gather(folder: Path | str | None, token: str | None, ca: Path | str | None) -> Credentials:
    token = _clean_token(token, "The token") if token else ""
    if folder:
        path = credentials_folder(folder)
        if not token and (path / TOKEN_FILE).exists():
            token = _clean_token(read_text(path / TOKEN_FILE), str(path / TOKEN_FILE))
        if not ca and (path / CA_FILE).exists():
            ca = path / CA_FILE
    return Credentials(token, read_ca(Path(ca).expanduser()) if ca else "")


def _clean_token(text: str, origin: str) -> str:
    # `QUADRIGA_TOKEN=$(cat token)` keeps the byte order mark that an editor gave the file.
    token = text.encode(errors="replace").decode("utf-8-sig").strip()
    if not has_token_shape(token):
        fault = "holds more than a token" if token else "is empty"
        raise InputError(f"{origin} {fault}. Give the token alone, without quotes or other words.")
    return token


def _unreadable(what: str, error: OSError) -> InputError:
    if isinstance(error, PermissionError):
        advice = f"Credentials are private to their owner, and this is user {os.getuid()}."
    else:
        advice = "`quadriga secure` makes credentials."
    return InputError(f"Cannot read {what}: {error.strerror}. {advice}")

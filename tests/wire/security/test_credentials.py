import pytest

from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import Credentials, find_credentials
from quadriga.wire.transport.channels import uses_tls
from tests.support.service.secured import make_credentials


@pytest.fixture
def root(tmp_path):
    return make_credentials(tmp_path)


@pytest.mark.parametrize("form", ["{}\n", "{}\r\n", "\ufeff{}\r\n", "\n  {} \t\n\n"])
def test_a_token_as_an_editor_or_a_shell_leaves_it_is_the_same_token(root, form):
    clean = find_credentials(root / "user")
    text = form.format(clean.token)
    (root / "user/token").write_bytes(text.encode())
    (root / "user/ca.crt").write_text(clean.ca, encoding="utf-8-sig", newline="\r\n")
    assert find_credentials(root / "user") == clean
    assert find_credentials(environ={"QUADRIGA_TOKEN": text}).token == clean.token


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "is empty"),
        (b"Bearer qdg_private", "holds more than a token"),
        (b"qdg_private\nqdg_other", "holds more than a token"),
        ("qdg_private".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_bad_token_file_is_named_and_not_quoted(root, data, message):
    (root / "user/token").write_bytes(data)
    with pytest.raises(InputError, match=f"user/token {message}") as refusal:
        find_credentials(root / "user")
    assert "qdg_private" not in str(refusal.value)


def test_arguments_outrank_variables_and_a_token_outranks_a_folders(root):
    def token(**arguments):
        return find_credentials(**arguments, environ=environ).token

    environ = {"QUADRIGA_CREDENTIALS": str(root / "viewer")}
    assert token() == (root / "viewer/token").read_text()
    environ["QUADRIGA_TOKEN"] = "inherited"
    assert token() == "inherited"
    assert token(folder=root / "user") == (root / "user/token").read_text()
    assert token(folder=root / "user", token="given") == "given"
    assert find_credentials(token="given", environ=environ).ca == (root / "user/ca.crt").read_text()


def test_a_missing_folder_or_a_key_given_as_the_ca_is_refused(root):
    with pytest.raises(InputError, match=r"Cannot read the credentials folder .*nobody: No such"):
        find_credentials(root / "nobody")
    with pytest.raises(InputError, match=r"tls\.key is no certificate"):
        find_credentials(ca=root / "worker/tls.key")


def test_a_token_beyond_loopback_always_gets_tls():
    assert uses_tls("head.example.com:7460", Credentials(token="qdg_private"))
    assert not uses_tls("head.example.com:7460", Credentials())


def test_a_traceback_or_a_log_that_shows_credentials_shows_no_token():
    assert "qdg_private" not in repr(Credentials(token="qdg_private"))

"""What `quadriga secure` makes, keeps and renews, and what a coordinator says of a bad folder."""

import shutil
import stat
from datetime import UTC, datetime, timedelta

import pytest

from quadriga.coordinator.access.folders import secure
from quadriga.coordinator.settings import parse_settings
from quadriga.wire.errors import InputError
from quadriga.wire.security.server_certificate import read_certificate
from quadriga.wire.security.tokens import token_hash

NOW = datetime.now(UTC)


@pytest.fixture
def root(tmp_path):
    secure(tmp_path / "cluster", ["Head.Example.com.", "10.0.0.5"], NOW)
    return tmp_path / "cluster"


def contents(root):
    return {str(f.relative_to(root)): f.read_bytes() for f in root.rglob("*") if f.is_file()}


def changed(before, after):
    return {name for name in before | after if before.get(name) != after.get(name)}


def settings_with(folder, insecure=False):
    return parse_settings(
        listen="0.0.0.0:7460",
        http="0.0.0.0:7461",
        home=folder.parent,
        database=None,
        checkpoints=None,
        worker_timeout_seconds=20,
        insecure=insecure,
        credentials=folder,
    )


def test_each_folder_holds_only_what_its_holder_needs_and_is_private(root):
    assert {folder.name: {f.name for f in folder.iterdir()} for folder in root.iterdir()} == {
        "authority": {"ca.crt", "ca.key"},
        "coordinator": {"ca.crt", "tls.crt", "tls.key", "tokens.json"},
        "worker": {"ca.crt", "tls.crt", "tls.key", "token"},
        "admin": {"ca.crt", "token"},
        "user": {"ca.crt", "token"},
        "viewer": {"ca.crt", "token"},
    }
    modes = {stat.filemode(path.stat().st_mode) for path in (root, *root.rglob("*"))}
    assert modes == {"drwx------", "-rw-------"}


def test_the_coordinators_folder_has_its_names_and_each_first_tokens_hash(root):
    security = settings_with(root / "coordinator").security
    names = ("head.example.com", "10.0.0.5", "localhost", "127.0.0.1", "::1")
    assert security.certificate.names == names
    assert {token.role: token.sha256 for token in security.first_tokens} == {
        file.parent.name: token_hash(file.read_text()) for file in root.glob("*/token")
    }


def test_running_it_again_changes_nothing(root):
    before = contents(root)
    assert secure(root, ["head.example.com"], NOW).written == []
    with pytest.raises(InputError, match=r"is not for new\.example\.com\. Add --renew"):
        secure(root, ["new.example.com"], NOW)
    assert contents(root) == before


def test_renewing_changes_only_the_two_certificates_and_keeps_every_name(root):
    before, first = contents(root), secure(root, [], NOW)
    renewed = secure(root, ["new.example.com"], NOW + timedelta(days=700), renew=True)
    assert changed(before, contents(root)) == {"coordinator/tls.crt", "worker/tls.crt"}
    assert renewed.hosts == ("new.example.com", *first.hosts)
    assert renewed.expiry == first.expiry + timedelta(days=700)
    authority = read_certificate(root / "user/ca.crt")
    read_certificate(root / "coordinator/tls.crt").verify_directly_issued_by(authority)


def test_a_removed_key_is_replaced_along_with_its_certificate(root):
    before = contents(root)
    (root / "coordinator/tls.key").unlink()
    secure(root, [], NOW)
    assert changed(before, contents(root)) == {"coordinator/tls.key", "coordinator/tls.crt"}
    assert "10.0.0.5" in settings_with(root / "coordinator").security.certificate.names


def test_without_its_authority_a_cluster_is_not_given_a_second_one(root):
    shutil.rmtree(root / "authority")
    before = contents(root)
    with pytest.raises(InputError, match="nothing can be signed"):
        secure(root, [], NOW)
    assert contents(root) == before


@pytest.mark.parametrize(
    "host", ["head:7460", "https://head", "a,b", "", "0.0.0.0", "quadriga-worker", "bücher.example"]
)
def test_a_host_that_no_certificate_should_name_is_refused_before_anything_is_made(tmp_path, host):
    with pytest.raises(InputError, match="--host is"):
        secure(tmp_path / "cluster", [host], NOW)
    assert not (tmp_path / "cluster").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tls.crt", "certificate", "tls.crt is no certificate"),
        ("tls.key", "key", "tls.key is not the unencrypted key of"),
        ("ca.crt", "", "ca.crt is no certificate"),
        ("tokens.json", "[]", "tokens.json is not as `quadriga secure` wrote it"),
        ("tokens.json", '{"version": 2}', "tokens.json: It has version 2"),
    ],
)
def test_a_damaged_file_is_named_at_the_start(root, name, text, message):
    (root / "coordinator" / name).write_text(text)
    with pytest.raises(InputError, match=message):
        settings_with(root / "coordinator")


def test_files_that_went_through_windows_still_serve(root):
    before = settings_with(root / "coordinator").security
    for file in (root / "coordinator").iterdir():
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    after = settings_with(root / "coordinator").security
    assert (after.ca, after.first_tokens) == (before.ca, before.first_tokens)


def test_the_wrong_folder_or_contradicting_flags_are_refused(root):
    with pytest.raises(InputError, match="one of the folders inside"):
        settings_with(root)
    with pytest.raises(InputError, match="Give the folder named coordinator"):
        settings_with(root / "worker")
    with pytest.raises(InputError, match="contradict"):
        settings_with(root / "coordinator", insecure=True)


def test_a_certificate_is_warned_of_in_its_last_month_and_refused_after_it(root, caplog):
    secure(root, [], NOW - timedelta(days=820), renew=True)
    settings_with(root / "coordinator")
    assert "tls.crt expires on" in caplog.text
    secure(root, [], NOW - timedelta(days=830), renew=True)
    with pytest.raises(InputError, match=r"tls\.crt expired on .* --renew"):
        settings_with(root / "coordinator")

"""What a user's own HOME shows of the worker's."""

import pytest

from quadriga.agent.confinement.user_home import furnish

MODEL = "models--org--model"


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def download(hub, revision, name):
    repository, blob = hub / MODEL, f"{revision}-{name}"
    write(repository / "blobs" / blob, blob)
    write(repository / "refs/main", revision)
    link = repository / "snapshots" / revision / name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(f"../../blobs/{blob}")


@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
def test_each_job_sees_what_the_operator_has_downloaded_by_then(tmp_path, variable):
    hub, own = tmp_path / "hub", tmp_path / "own"
    model = own / ".cache/huggingface/hub" / MODEL
    for revision, name in [("old", "config"), ("old", "weights"), ("new", "weights")]:
        download(hub, revision, name)
        furnish(own, {variable: str(hub)}, tmp_path / "account")
        main = (model / "refs/main").read_text()
        assert (model / "snapshots" / main / name).read_text() == f"{revision}-{name}"
    assert not (model / "refs/main").is_symlink()


def test_weights_are_never_copied_and_a_broken_download_is_left_out(tmp_path):
    hub, own = tmp_path / "hub", tmp_path / "own"
    write(hub / MODEL / "snapshots/main/weights", "as `cp -rL` leaves them")
    write(hub / MODEL / "blobs/digest.incomplete", "half")
    furnish(own, {"HF_HUB_CACHE": str(hub)}, tmp_path / "account")
    assert [(file.name, file.is_symlink()) for file in own.rglob("*") if file.is_file()] == [
        ("weights", True)
    ]


@pytest.mark.parametrize("name", [".config/wandb/settings", ".keras/keras.json"])
def test_a_librarys_settings_hold_in_a_folder_that_the_job_can_write(tmp_path, name):
    write(tmp_path / "account" / name, "the operator's")
    furnish(tmp_path / "own", {}, tmp_path / "account")
    settings = tmp_path / "own" / name
    assert settings.read_text() == "the operator's"
    assert settings.parent.resolve().is_relative_to(tmp_path / "own")

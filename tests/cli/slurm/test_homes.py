import pytest

from quadriga.cli.local.home import Home
from quadriga.cli.slurm.entry import default_home
from quadriga.wire.errors import InputError


@pytest.fixture
def home(tmp_path, monkeypatch):
    def home(file="a.yaml", *overrides, continues=False):
        return default_home(tmp_path / file, overrides, continues=continues)

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    for name in ("a.yaml", "b.yaml"):
        (tmp_path / name).touch()
    return home


def test_the_first_experiment_keeps_the_folders_home_and_the_others_get_their_own(home, tmp_path):
    home("mistyped.yaml")
    homes = [home("a.yaml", "seed=1"), home(), home("b.yaml")]
    assert homes[0] == Home.default_for(tmp_path)
    assert len(set(homes)) == 3
    assert [home("b.yaml"), home(), home("a.yaml", "seed=1")] == homes[::-1]


def test_an_array_that_repeats_one_command_continues_one_job(home, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    first = home()
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    assert home() == first


def test_continuing_with_other_settings_needs_a_home_only_if_there_are_several(home):
    assert home() == home("a.yaml", "steps=9", continues=True)
    home("b.yaml").create()
    with pytest.raises(InputError, match="Give the --home"):
        home("a.yaml", "steps=9", continues=True)

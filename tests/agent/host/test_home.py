import pytest

from quadriga.agent.host.home import open_home
from quadriga.wire.errors import InputError


@pytest.mark.parametrize("target", ["id", "unmounted/id"])
def test_an_id_that_cannot_be_read_is_not_replaced(tmp_path, target):
    (tmp_path / "id").symlink_to(target)
    with pytest.raises(InputError, match="Cannot use"), open_home(tmp_path, None):
        pass
    assert str((tmp_path / "id").readlink()) == target

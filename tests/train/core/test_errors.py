from pathlib import Path

import pytest

import quadriga.train
from quadriga.train.core.errors import user_traceback

TRAINER = Path(quadriga.train.__file__).parent


@pytest.mark.parametrize(
    "folder", [TRAINER, Path("/env/site-packages/quadriga/train")], ids=["checkout", "installed"]
)
def test_the_frames_of_every_module_of_the_trainer_are_hidden(folder):
    for file in TRAINER.rglob("*.py"):
        with pytest.raises(ZeroDivisionError) as raised:
            exec(compile("1 / 0", str(folder / file.relative_to(TRAINER)), "exec"))
        report = user_traceback(raised.value)
        assert report.count('File "') == 1 and "test_errors.py" in report

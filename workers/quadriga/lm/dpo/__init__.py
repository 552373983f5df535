"""Direct preference optimization: `task: dpo`."""

from quadriga.lm.dpo.task import build

__all__ = ["build"]

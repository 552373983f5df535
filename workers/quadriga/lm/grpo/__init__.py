"""Group relative policy optimization: `task: grpo`."""

from quadriga.lm.grpo.task import build

__all__ = ["build"]

"""Compiling is most of a small test's time, so this process generates machine code the quick way.

XLA's own passes run as ever, and the processes that tests start use its defaults.
"""

import jax
import pytest
from jax._src import compiler

_OPTIONS = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False

_usual_options = compiler.get_compile_options


def _quick_options(*arguments, env_options_overrides=None, **keywords):
    overrides = _OPTIONS | (env_options_overrides or {})
    return _usual_options(*arguments, env_options_overrides=overrides, **keywords)


def compile_quickly():
    compiler.get_compile_options = _quick_options


@pytest.fixture(scope="module")
def optimized():
    """For a module whose tests depend on the machine code, as for its last bits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", _usual_options)
        jax.clear_caches()
        yield
    jax.clear_caches()

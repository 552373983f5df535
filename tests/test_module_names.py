"""Child processes are started by module name, in strings that no import checks."""

import ast
import re
from pathlib import Path

ROOTS = [Path(__file__).parents[1] / name for name in ("proto", "service", "workers")]
PACKAGES = "|".join(path.name for root in ROOTS for path in root.glob("quadriga/*/"))
# A string that is a module's name, or a program that imports one.
MODULE = re.compile(rf"(?:\A|^from )(quadriga\.(?:{PACKAGES})(?:\.[a-z_0-9]+)*)(?:\Z|:| im)", re.M)


def test_every_module_that_the_source_names_in_a_string_exists():
    named = {
        name
        for root in ROOTS
        for file in root.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for name in MODULE.findall(node.value)
    }
    assert {"quadriga.corpus", "quadriga.agent.processes.launcher"} <= named
    modules = {
        ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        for root in ROOTS
        for file in root.rglob("*.py")
    }
    assert named - modules == set()

"""A library that raises as it is imported, in the place of the real one."""

from tests.support.python_path import importing_from

ERROR = "AttributeError: no attribute 'Box' here"


def shadow(folder, library, source="raise AttributeError(\"no attribute 'Box'\\nhere\")"):
    """The environment in which `import LIBRARY` runs `source`."""
    folder.mkdir(exist_ok=True)
    (folder / f"{library}.py").write_text(source)
    return importing_from(folder)

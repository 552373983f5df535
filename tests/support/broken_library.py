"""A library that raises as it is imported, in the place of the real one."""

import os

ERROR = "AttributeError: no attribute 'Box' here"


def shadow(folder, library, source="raise AttributeError(\"no attribute 'Box'\\nhere\")"):
    """The environment in which `import LIBRARY` runs `source`."""
    folder.mkdir(exist_ok=True)
    (folder / f"{library}.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}

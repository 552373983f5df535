"""Lets a child process import from one more folder."""

import os


def importing_from(folder):
    """The variable that puts `folder` first, and keeps the code under test."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}

"""Storage that is away for a while, and then is back as it was."""

import contextlib
import errno
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

LONGEST_FLICKER_SECONDS = 0.03


@contextlib.contextmanager
def unmounted(folder):
    """What is written to its path meanwhile is out of sight afterwards, as beneath a mount."""
    hidden = folder.rename(folder.with_name(f"{folder.name}.away"))
    try:
        yield
    finally:
        while hidden.exists():
            try:
                hidden.rename(folder)
            except OSError as error:
                assert error.errno == errno.ENOTEMPTY
                shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def flickering(folder, dice):
    """Away and back again many times a second."""
    done, dice = threading.Event(), random.Random(dice.random())

    def flicker():
        # It stays for longer than it leaves, so that some saves get as far as pruning.
        while not done.wait(dice.uniform(0, 5 * LONGEST_FLICKER_SECONDS)):
            with unmounted(folder):
                done.wait(dice.uniform(0, LONGEST_FLICKER_SECONDS))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(flicker)
        try:
            yield
        finally:
            done.set()
    running.result()


@contextlib.contextmanager
def moved_aside(paths):
    hidden = {path: path.rename(path.with_name(f"{path.name}.away")) for path in paths}
    try:
        yield
    finally:
        for path, aside in hidden.items():
            aside.rename(path)

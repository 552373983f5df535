"""Writes credentials.tar.xz. Run it with the Python of an installation of commit 33bcbf7.

The archive holds what `quadriga secure` wrote, for no real cluster. Only the certificates' dates
differ from a user's: they span a century, so that the test does not depend on the day.
"""

import tarfile
import tempfile
from datetime import timedelta
from pathlib import Path

from quadriga.cli.secure import secure

from quadriga.coordinator.access import authority

authority.AUTHORITY_LIFE = authority.CERTIFICATE_LIFE = timedelta(days=90 * 365)
authority._BACKDATING = timedelta(days=10 * 365)


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


with tempfile.TemporaryDirectory() as folder:
    secure(Path(folder), ["head.example.com"])
    with tarfile.open(Path(__file__).with_name("credentials.tar.xz"), "w:xz") as archive:
        archive.add(folder, "credentials", filter=anonymous)

"""The coordinator of a run under Slurm, whose tokens are all its owner's."""

import sqlite3
from contextlib import closing

from tests.support.service.secured import JOB, SecuredCoordinator, make_credentials


def test_its_jobs_are_the_owners_and_need_no_grant_and_its_tokens_are_not_kept(tmp_path):
    credentials = make_credentials(tmp_path / "credentials")
    with SecuredCoordinator(credentials, tmp_path / "home", "--personal") as coordinator:
        job = coordinator.admin.submit(JOB | {"priority": 5, "secrets": ["KEY"]})
        assert job.status().user is None
        assert coordinator.admin.is_own(job.status())
        assert job.page_url() is None
        assert coordinator.get("/api/jobs")[0] == 401
    with closing(sqlite3.connect(tmp_path / "home/quadriga.db")) as database:
        assert not database.execute("SELECT * FROM tokens").fetchall()

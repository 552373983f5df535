"""Grants on a real secured coordinator."""

import pytest

from quadriga.client import AccessError, GrantStatus, InputError, NotFoundError
from tests.support.service.secured import JOB, SecuredCoordinator

NOWHERE = JOB | {"resources": {"labels": {"worker": "none"}}}
NEEDY = NOWHERE | {"priority": 5, "secrets": ["KEY", "HF_TOKEN"]}
SWEEP = {"sweep": {"metric": "loss", "parameters": {"seed": [1, 2]}}}


def test_every_way_in_names_the_command_to_ask_for(secured):
    admin, ann = secured.admin, secured.client(secured.new_token("ann"))
    admin.grant("ann", priority=5, secrets=["KEY", "HF_TOKEN"])
    job, others = ann.submit(NEEDY), admin.submit(NEEDY)
    sweep = ann.submit(NEEDY | SWEEP)
    job.cancel(), others.cancel(), sweep.cancel()
    assert admin.revoke_grant("ann", priority=True, secrets=["KEY"]).secrets == ["HF_TOKEN"]
    ways = [lambda: ann.submit(NEEDY), job.resume, admin.job(job.id).resume]
    ways += [ann.job(others.id).fork, lambda: ann.submit(NEEDY | SWEEP), sweep.resume]
    for way in ways:
        with pytest.raises(AccessError, match=r"grants add ann --priority 5 --secret KEY$"):
            way()
    ann.submit(NOWHERE | {"priority": -3, "secrets": ["HF_TOKEN"]}).cancel()


def test_an_admins_jobs_need_grants_once_their_token_is_revoked(secured):
    token = secured.new_token("eve", "admin")
    job = secured.admin.job(secured.client(token).submit(NEEDY).id)
    with pytest.raises(AccessError, match="grants add eve"):
        secured.client(secured.new_token("eve")).submit(NEEDY)
    assert "grant" not in job.status().wait_reason
    secured.revoke(token)
    assert job.status().wait_reason.startswith("It cannot start, since eve has no grant")
    job.cancel()


@pytest.mark.parametrize(
    ("user", "granted", "error", "words"),
    [
        ("usr", {"priority": 1}, NotFoundError, "No token has the name usr"),
        ("user", {}, InputError, "Nothing to grant"),
        ("user", {"priority": -1}, InputError, "need no grant"),
        ("user", {"secrets": ["KEY=hunter2"]}, InputError, "'KEY' needs the name of one"),
    ],
)
def test_a_grant_that_makes_no_sense_is_refused(secured, user, granted, error, words):
    with pytest.raises(error, match=words):
        secured.admin.grant(user, **granted)


def test_grants_and_their_absence_outlast_a_crash(secured, tmp_path):
    with SecuredCoordinator(secured.credentials, tmp_path) as first:
        first.admin.grant("user", priority=5, secrets=["KEY", "HF_TOKEN"])
        job_id = first.client(first.first_token("user")).submit(NEEDY).id
        first.admin.revoke_grant("user", secrets=["KEY"])
    with SecuredCoordinator(secured.credentials, tmp_path) as second:
        assert second.admin.grants() == [GrantStatus("user", 5, ["HF_TOKEN"])]
        assert "grants add user --secret KEY`" in second.admin.job(job_id).status().wait_reason

"""A real coordinator when clocks are set, and when its database is full or away."""

import time

import grpc
import pytest
from sqlalchemy.exc import OperationalError

from quadriga.client import Client, CoordinatorError
from quadriga.coordinator.store.engine import (
    create_engine,
    describe_error,
    parse_database_url,
    sqlite_url,
)
from quadriga.coordinator.store.writer import StoreWriter, VanishedError
from quadriga.v1 import job_pb2
from tests.support.broken_library import shadow
from tests.support.infrastructure.small_disk import mounted
from tests.support.service.agent_process import AgentProcess
from tests.support.service.coordinator_process import CoordinatorProcess, PlayedAgent
from tests.support.service.trainer_events import exited
from tests.support.waiting import wait_until


def test_an_agent_rejoins_with_a_new_home_after_its_clock_was_set_back(coordinator, tmp_path):
    next_year = int((time.time() + 365 * 86_400) * 1e6)
    stale = PlayedAgent(coordinator, "set-back", incarnation=next_year)
    options = {"coordinator": coordinator.address, "home": str(tmp_path), "id": "set-back"}
    agent = AgentProcess(tmp_path / "log", **options, keep_spare=False)
    try:
        wait_until(
            lambda: stale.begin(assignments_version="").code() == grpc.StatusCode.ABORTED,
            "the stale agent to be fenced",
        )
        # Its very first call, long delayed, takes nothing back.
        assert stale.begin(joining=True).result().incarnation_to_exceed > next_year
        assert stale.begin().code() == grpc.StatusCode.ABORTED
        agent.process.terminate()
        assert agent.exit_status() == 0
    finally:
        agent.close()


@pytest.mark.slow
def test_a_job_does_not_wait_out_the_hour_by_which_the_coordinators_clock_was_set_back(
    start_coordinator, tmp_path, monkeypatch
):
    clock = (
        "import os, time; real = time.time\n"
        f"time.time = lambda: real() - 3600 * os.path.exists('{tmp_path}/set')"
    )
    monkeypatch.setenv(*shadow(tmp_path / "site", "sitecustomize", clock).popitem())
    coordinator = start_coordinator()
    agent, job = PlayedAgent(coordinator, "a"), coordinator.submit()
    agent.call()
    agent.say(job, exited("STORAGE_FAULT"))
    (tmp_path / "set").touch()
    [assignment] = wait_until(lambda: agent.call().assignments, "the next attempt")
    assert assignment.attempt == 2


def test_a_cancel_on_a_full_database_says_so_and_works_once_there_is_room(tmp_path):
    with mounted(tmp_path / "disk") as disk:
        coordinator = CoordinatorProcess(disk.path)
        try:
            with Client(coordinator.address, outage_seconds=1) as client:
                job = client.job(coordinator.submit().id)
                job.status()
                disk.fill()
                with pytest.raises(CoordinatorError, match="its disk has no room"):
                    job.cancel()
                disk.free()
                wait_until(coordinator.is_leading, "the coordinator to recover")
                assert job.cancel().state == "CANCELLED"
        finally:
            coordinator.kill()


@pytest.mark.slow
def test_a_database_that_has_lost_its_tables_is_not_begun_anew_under_running_jobs(
    postgres, start_coordinator
):
    coordinator = start_coordinator("--database", postgres.empty_database())
    agent, job = PlayedAgent(coordinator, "a"), coordinator.submit()
    postgres.execute("ALTER SCHEMA public RENAME TO away; CREATE SCHEMA public")
    try:
        postgres.drop_lock_holders()
        with Client(coordinator.address) as client:

            def refusal():
                return agent.begin(assignments_version="").details() or ""

            wait_until(lambda: "has gone or is empty" in refusal(), "the coordinator to notice")
            with pytest.raises(CoordinatorError, match="has gone or is empty"):
                client.job(job.id).cancel()
    finally:
        postgres.execute("DROP SCHEMA public CASCADE; ALTER SCHEMA away RENAME TO public")
    wait_until(coordinator.is_leading, "the coordinator to recover")
    assert coordinator.get(job).state == job_pb2.JOB_STATE_RUNNING


def test_postgresqls_word_for_a_full_disk_is_understood(postgres):
    engine = create_engine(parse_database_url(postgres.url))
    with engine.connect() as connection, pytest.raises(OperationalError) as raised:
        connection.exec_driver_sql("DO $$ BEGIN RAISE disk_full; END $$")
    engine.dispose()
    assert "its disk has no room" in describe_error(raised.value)


def test_a_sqlite_file_that_is_away_is_not_created_again(tmp_path):
    engine = create_engine(sqlite_url(tmp_path / "unmounted/quadriga.db"))
    with pytest.raises(VanishedError):
        StoreWriter.acquire(engine, must_exist=True)
    assert not list(tmp_path.iterdir())

import pytest

from tests.support.service.cluster import Cluster, Processes
from tests.support.training.tiny_job import TinyJob


@pytest.fixture(scope="session")
def compile_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("compile-cache")


@pytest.fixture(scope="session")
def secret():
    return "correct-horse-battery-staple"


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, compile_cache, secret):
    """One worker with two devices. A test that kills a part of it puts that part back."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        options = ("--compile-cache", compile_cache, "--secret", "TOKEN", "--http", "127.0.0.1:0")
        cluster.worker = cluster.start_worker("host", *options, env={"TOKEN": secret})
        yield cluster


@pytest.fixture(scope="session")
def undisturbed(cluster, tmp_path_factory):
    """The tiny job, run to its end on two devices."""
    tiny = TinyJob(tmp_path_factory.mktemp("undisturbed"))
    job = cluster.client.submit(tiny.file, overrides=["resources.devices=2"])
    status = job.wait(timeout=120)
    assert status.state == "SUCCEEDED", status.error
    return job


@pytest.fixture
def tiny(tmp_path):
    return TinyJob(tmp_path)


@pytest.fixture
def submit(cluster, tiny):
    """Submits the tiny job with overrides. What a test leaves unfinished is cancelled."""
    jobs = []

    def submit(*overrides, devices=2):
        overrides = [f"resources.devices={devices}", *overrides]
        jobs.append(cluster.client.submit(tiny.file, overrides=overrides))
        return jobs[-1]

    yield submit
    for job in jobs:
        job.cancel()


@pytest.fixture
def commands(tmp_path):
    with Processes(tmp_path / "commands") as commands:
        yield commands

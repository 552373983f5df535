import grpc
import pytest

from quadriga.v1 import job_service_pb2 as pb
from tests.support.service.trainer_events import exited, saved, started, steps, unpacked


def lineage(coordinator, job_id):
    first, *rest = coordinator.jobs.GetLineage(pb.GetLineageRequest(id=job_id))
    return first.job, [part.leg for part in rest]


def test_legs_change_with_the_versions_and_leave_out_what_was_rolled_back(coordinator, agent):
    job = coordinator.submit(1, resources=agent.only)
    for attempt, (restored, jax) in enumerate([(0, "1"), (4, "2"), (4, "3"), (8, "3")], 1):
        if restored:
            coordinator.jobs.ResumeJob(pb.ResumeJobRequest(id=job.id))
        agent.call()
        event = started(restored, microbatch_size=5)
        event.started.versions["jax"] = jax
        agent.say(job, event, steps(restored + 1, restored + 6), saved(4), exited("FAILED"))
        assert len(coordinator.get(job).attempts) == attempt
    found, legs = lineage(coordinator, job.id[:10])
    assert (found.id, found.step) == (job.id, 14)
    assert [(leg.after_step, dict(leg.versions)) for leg in legs] == [
        (0, {"jax": "1"}),
        (4, {"jax": "3"}),
    ]
    assert {(leg.spec.microbatch_size, leg.spec.resources.devices) for leg in legs} == {(5, 1)}


def test_a_prefix_must_fit_exactly_one_job(coordinator):
    ids = []
    while len({job_id[0] for job_id in ids}) == len(ids):
        ids.append(coordinator.cancel(coordinator.submit(resources={"labels": {"a": "b"}})).id)
    refusals = {ids[-1][0]: "Several jobs begin with", "%": "no job '%'", "": "no job ''"}
    for prefix, message in refusals.items():
        with pytest.raises(grpc.RpcError, match=message):
            lineage(coordinator, prefix)


def test_pages_of_blocks_have_each_step_once(coordinator, agent):
    job = agent.start(coordinator.submit(1, resources=agent.only))
    for first in (1, 301):  # More than a page's bytes.
        wide = steps(first, first + 299, lambda step: {f"m{i}": step / 3 for i in range(500)})
        agent.say(job, wide)
    request, pages = pb.ListMetricsRequest(id=job.id, after_step=7, as_blocks=True), []
    while not pages or request.page_token:
        pages.append(coordinator.jobs.ListMetrics(request))
        request.page_token = pages[-1].next_page_token
    assert len(pages) == 2
    rows = [(row.step, row.values["m499"]) for row in unpacked(pages)]
    assert rows == [(step, step / 3) for step in range(8, 601)]

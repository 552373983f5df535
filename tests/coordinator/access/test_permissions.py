"""Every RPC and HTTP route, tried by every kind of caller. A new one needs a row here."""

import contextlib
import urllib.error

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from quadriga.agent.monitoring import routes as worker_routes
from quadriga.coordinator.api import permissions
from quadriga.coordinator.web import routes
from quadriga.v1.sweep_service_pb2 import CancelSweepRequest, SubmitSweepRequest
from quadriga.v1.sweep_service_pb2_grpc import SweepServiceStub
from quadriga.wire.security.tokens import new_token
from tests.support.service.agent_process import AgentProcess
from tests.support.service.secured import JOB, https_get
from tests.support.service.sweep_story import sweep_spec

STRANGERS = {"no token", "wrong", "revoked"}
ADMINS, WORKERS = {"admin"}, {"worker"}
OWNERS = {"user", "admin"}
USERS = OWNERS | {"another user"}
VIEWERS = USERS | {"viewer"}
ANYONE = VIEWERS | WORKERS | STRANGERS

# A request's `id` names a job or a sweep of "user".
RPCS = {
    "/grpc.health.v1.Health/Check": ANYONE,
    "/grpc.health.v1.Health/Watch": ANYONE,
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": VIEWERS,
    "/quadriga.v1.JobService/GetJob": VIEWERS,
    "/quadriga.v1.JobService/ListJobs": VIEWERS,
    "/quadriga.v1.JobService/WatchJob": VIEWERS,
    "/quadriga.v1.JobService/StreamLogs": VIEWERS,
    "/quadriga.v1.JobService/ListMetrics": VIEWERS,
    "/quadriga.v1.JobService/GetLineage": VIEWERS,
    "/quadriga.v1.JobService/ListMedia": VIEWERS,
    "/quadriga.v1.JobService/ListWorkers": VIEWERS,
    "/quadriga.v1.JobService/UploadBundle": USERS,
    "/quadriga.v1.JobService/DownloadBundle": USERS | WORKERS,
    "/quadriga.v1.JobService/SubmitJob": USERS,
    "/quadriga.v1.JobService/ForkJob": USERS,
    "/quadriga.v1.JobService/CancelJob": OWNERS,
    "/quadriga.v1.JobService/ResumeJob": OWNERS,
    "/quadriga.v1.JobService/ProfileJob": OWNERS,
    "/quadriga.v1.JobService/DeleteJob": OWNERS,
    "/quadriga.v1.JobService/DrainWorker": ADMINS,
    "/quadriga.v1.SweepService/GetSweep": VIEWERS,
    "/quadriga.v1.SweepService/ListSweeps": VIEWERS,
    "/quadriga.v1.SweepService/WatchSweep": VIEWERS,
    "/quadriga.v1.SweepService/SubmitSweep": USERS,
    "/quadriga.v1.SweepService/CancelSweep": OWNERS,
    "/quadriga.v1.SweepService/ResumeSweep": OWNERS,
    "/quadriga.v1.SweepService/DeleteSweep": OWNERS,
    "/quadriga.v1.AgentService/Reconcile": WORKERS,
    "/quadriga.v1.AccessService/WhoAmI": VIEWERS | WORKERS,
    "/quadriga.v1.AccessService/CreateToken": ADMINS,
    "/quadriga.v1.AccessService/ListTokens": ADMINS,
    "/quadriga.v1.AccessService/RevokeToken": ADMINS,
    "/quadriga.v1.AccessService/AddGrant": ADMINS,
    "/quadriga.v1.AccessService/RevokeGrant": ADMINS,
    "/quadriga.v1.AccessService/ListGrants": VIEWERS,
}
# gRPC's health library brings this one along, and it has been given no rule.
UNRULED = "/grpc.health.v1.Health/List"
COORDINATOR_ROUTES = {
    "/healthz": ANYONE,
    "/readyz": ANYONE,
    "/metrics": VIEWERS,
    "/discovery/workers": VIEWERS,
    "/api/jobs": VIEWERS,
    "/api/job": VIEWERS,
    "/api/sweep": VIEWERS,
    "/api/comparison": VIEWERS,
    "/api/closing": VIEWERS,
    "/api/log": VIEWERS,
    "/api/curves": VIEWERS,
    "/api/layers": VIEWERS,
    "/api/media": VIEWERS,
    "/api/media/file": VIEWERS,
    "/api/workers": VIEWERS,
    # The page's own files, which are the same for every cluster. It then asks for a token.
    **dict.fromkeys(routes.FILES, ANYONE),
}
WORKER_ROUTES = {"/healthz": ANYONE, "/metrics": VIEWERS}

# The answers of a handler that was reached, to a request that is nearly empty.
GRPC_VERDICTS = dict.fromkeys(["OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION"], "in")
GRPC_VERDICTS |= {"UNAUTHENTICATED": "unknown", "PERMISSION_DENIED": "forbidden"}
HTTP_VERDICTS = {200: "in", 204: "in", 400: "in", 404: "in", 401: "unknown", 403: "forbidden"}


def expected(allowed):
    refusals = {caller: "unknown" if caller in STRANGERS else "forbidden" for caller in ANYONE}
    return refusals | dict.fromkeys(allowed, "in")


@pytest.fixture(scope="module")
def tokens(secured):
    revoked = secured.new_token("former", "admin")
    secured.revoke(revoked)
    first = {role: secured.first_token(role) for role in ("viewer", "user", "admin", "worker")}
    others = {"another user": secured.new_token("another"), "revoked": revoked}
    return first | others | {"no token": "", "wrong": new_token()}


@pytest.fixture(scope="module")
def channels(secured, tokens):
    return {caller: secured.channel(token) for caller, token in tokens.items()}


@pytest.fixture(scope="module")
def served(channels):
    """The methods that the running coordinator says it has, by path."""
    database = ProtoReflectionDescriptorDatabase(channels["admin"])
    pool = DescriptorPool(database)
    return {
        f"/{service}/{method.name}": method
        for service in database.get_services()
        for method in pool.FindServiceByName(service).methods
    }


@pytest.fixture(scope="module")
def worker(secured, tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    agent = AgentProcess(
        folder / "stderr.txt",
        home=str(folder),
        coordinator=secured.address,
        credentials=str(secured.credentials / "worker"),
        http="127.0.0.1:0",
        keep_spare=False,
    )
    with contextlib.closing(agent):
        yield agent


def code_of(channel, path, request):
    """On the wire, every kind of call is a stream in both directions."""
    call = channel.stream_stream(path)(iter([request.SerializeToString()]), timeout=30)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code().name
    call.cancel()
    return "OK"


def test_every_rpc_has_a_row_and_a_rule(served):
    assert (
        set(served) - {UNRULED} == set(RPCS) == {*permissions.REQUIRED_ROLES, *permissions.PUBLIC}
    )


def test_an_rpc_without_a_rule_is_refused_even_to_an_admin(channels, served):
    request = GetMessageClass(served[UNRULED].input_type)()
    assert code_of(channels["admin"], UNRULED, request) == "PERMISSION_DENIED"


def test_every_route_has_a_row():
    assert set(routes.ROUTES) == set(COORDINATOR_ROUTES)
    assert set(worker_routes.ROUTES) == set(WORKER_ROUTES)


@pytest.mark.parametrize("path", RPCS)
def test_an_rpc_lets_in_only_those_in_its_row(secured, tokens, channels, served, path):
    user, verdicts = secured.client(tokens["user"]), {}
    for caller, channel in channels.items():
        request = GetMessageClass(served[path].input_type)()
        if hasattr(request, "id") and "SweepService" in path:
            spec = sweep_spec({"seed": [1]}, {"resources": {"labels": {"worker": "none"}}})
            stub = SweepServiceStub(channels["user"])
            request.id = stub.SubmitSweep(SubmitSweepRequest(spec=spec)).sweep.id
            stub.CancelSweep(CancelSweepRequest(id=request.id))
        elif hasattr(request, "id"):
            job = user.submit(JOB | {"resources": {"labels": {"worker": "none"}}})
            request.id = job.cancel().id
        code = code_of(channel, path, request)
        verdicts[caller] = GRPC_VERDICTS.get(code, code)
    assert verdicts == expected(RPCS[path])


@pytest.mark.parametrize("path", COORDINATOR_ROUTES)
def test_a_coordinators_route_lets_in_only_those_in_its_row(secured, tokens, path):
    statuses = {caller: secured.get(path, token)[0] for caller, token in tokens.items()}
    verdicts = {caller: HTTP_VERDICTS.get(status, status) for caller, status in statuses.items()}
    assert verdicts == expected(COORDINATOR_ROUTES[path])


def test_plain_http_gets_only_the_advice_to_use_https(secured):
    with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
        secured.process.fetch("/metrics")
    assert refusal.value.read() == b"This port uses TLS. Use https://.\n"


@pytest.mark.parametrize("path", WORKER_ROUTES)
def test_a_workers_route_lets_in_only_those_in_its_row(secured, tokens, worker, path):
    verdicts = {}
    for caller, token in tokens.items():
        status, _ = https_get(worker.summary["http"], path, secured.ca, token, "quadriga-worker")
        verdicts[caller] = HTTP_VERDICTS.get(status, status)
    assert verdicts == expected(WORKER_ROUTES[path])

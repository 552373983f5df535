"""Says who may make each call. A call that is not listed here is refused."""

from quadriga.wire.security.tokens import Role

# Probes carry no token, and learn only whether this coordinator leads.
PUBLIC = {"/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"}

# A role includes those below it. A comment names what the call's handler checks besides.
REQUIRED_ROLES: dict[str, tuple[Role, ...]] = {
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": (Role.VIEWER,),
    "/quadriga.v1.JobService/GetJob": (Role.VIEWER,),
    "/quadriga.v1.JobService/ListJobs": (Role.VIEWER,),
    "/quadriga.v1.JobService/WatchJob": (Role.VIEWER,),
    "/quadriga.v1.JobService/StreamLogs": (Role.VIEWER,),
    "/quadriga.v1.JobService/ListMetrics": (Role.VIEWER,),
    "/quadriga.v1.JobService/GetLineage": (Role.VIEWER,),
    "/quadriga.v1.JobService/ListMedia": (Role.VIEWER,),
    "/quadriga.v1.JobService/ListWorkers": (Role.VIEWER,),
    "/quadriga.v1.JobService/UploadBundle": (Role.USER,),
    "/quadriga.v1.JobService/DownloadBundle": (Role.USER, Role.WORKER),  # A worker: of running jobs
    "/quadriga.v1.JobService/SubmitJob": (Role.USER,),
    "/quadriga.v1.JobService/ForkJob": (Role.USER,),  # Any job, since a user may read them all
    "/quadriga.v1.JobService/CancelJob": (Role.USER,),  # Own jobs
    "/quadriga.v1.JobService/ResumeJob": (Role.USER,),  # Own jobs
    "/quadriga.v1.JobService/DeleteJob": (Role.USER,),  # Own jobs
    "/quadriga.v1.JobService/ProfileJob": (Role.USER,),  # Own jobs
    "/quadriga.v1.JobService/DrainWorker": (Role.ADMIN,),
    "/quadriga.v1.SweepService/GetSweep": (Role.VIEWER,),
    "/quadriga.v1.SweepService/ListSweeps": (Role.VIEWER,),
    "/quadriga.v1.SweepService/WatchSweep": (Role.VIEWER,),
    "/quadriga.v1.SweepService/SubmitSweep": (Role.USER,),
    "/quadriga.v1.SweepService/CancelSweep": (Role.USER,),  # Own sweeps
    "/quadriga.v1.SweepService/ResumeSweep": (Role.USER,),  # Own sweeps
    "/quadriga.v1.SweepService/DeleteSweep": (Role.USER,),  # Own sweeps
    "/quadriga.v1.AgentService/Reconcile": (Role.WORKER,),
    "/quadriga.v1.AccessService/WhoAmI": (Role.VIEWER, Role.WORKER),
    "/quadriga.v1.AccessService/CreateToken": (Role.ADMIN,),
    "/quadriga.v1.AccessService/ListTokens": (Role.ADMIN,),
    "/quadriga.v1.AccessService/RevokeToken": (Role.ADMIN,),
    "/quadriga.v1.AccessService/AddGrant": (Role.ADMIN,),
    "/quadriga.v1.AccessService/RevokeGrant": (Role.ADMIN,),
    "/quadriga.v1.AccessService/ListGrants": (Role.VIEWER,),
}

from pathlib import Path

import pytest
from cryptography.exceptions import InvalidSignature

from quadriga.agent.attempts.gang_tls import write_gang_tls
from quadriga.coordinator.api.secured_assignments import complete
from quadriga.v1.trainer_pb2 import Assignment
from quadriga.wire.security.server_certificate import read_certificate


@pytest.mark.parametrize("other", [("b", 1, b"key"), ("a", 2, b"key"), ("a", 1, b"another")])
def test_ranks_trust_each_other_and_no_other_attempt_job_or_cluster(tmp_path, other):
    def tls(folder, job_id, attempt, key):
        assignment = Assignment(job_id=job_id, attempt=attempt)
        complete(assignment, key, [])
        return write_gang_tls(assignment.gang_secret, tmp_path / folder)

    authority = read_certificate(Path(tls("first", "a", 1, b"key").ca_file))
    peer, stranger = (
        read_certificate(Path(files.certificate_file))
        for files in (tls("second", "a", 1, b"key"), tls("stranger", *other))
    )
    peer.verify_directly_issued_by(authority)
    with pytest.raises(InvalidSignature):
        stranger.verify_directly_issued_by(authority)

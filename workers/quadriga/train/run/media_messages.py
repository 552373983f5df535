"""Turns a task's images and texts into the messages that observers get."""

import os
from collections.abc import Mapping

from quadriga.train.core.media import Image, Text
from quadriga.v1.job_pb2 import Media
from quadriga.wire.jobs.spec import JobSpec
from quadriga.wire.security.scrubbing import Scrubber


def media_messages(shown: Mapping[str, Image | Text], step: int, spec: JobSpec) -> list[Media]:
    # Trackers and the checkpoint folder get the texts without passing the agent, which redacts.
    secrets = [os.environ[name] for name in spec.secrets if name in os.environ]
    scrub = Scrubber(secrets).scrub if secrets and shown else str
    return [
        Media(step=step, name=name, png=item.png)
        if isinstance(item, Image)
        else Media(step=step, name=name, text=scrub(item.text))
        for name, item in shown.items()
    ]

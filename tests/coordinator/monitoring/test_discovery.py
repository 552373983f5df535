import json

import pytest

from quadriga.coordinator.monitoring.discovery import target_groups
from quadriga.coordinator.state import workers
from tests.support.infrastructure.prometheus import running_prometheus, shipped_config
from tests.support.service.cluster import dead_address
from tests.support.service.coordinator_process import PlayedAgent
from tests.support.waiting import wait_until


def targets(story):
    return [
        (*group["targets"], group["labels"]["__meta_quadriga_worker_id"])
        for group in target_groups(story.cluster.workers.values())
    ]


def test_only_workers_that_serve_metrics_are_targets(story):
    story.join("serving", http_address="10.0.0.1:7462")
    story.join("mute")
    assert targets(story) == [("10.0.0.1:7462", "serving")]


def test_a_silent_worker_stays_until_it_is_drained_and_one_that_left_goes(story):
    story.join("silent", http_address="10.0.0.1:7462")
    story.join("left", http_address="10.0.0.2:7462")
    story.call("left", leaving=True)
    story.lose("silent")
    assert targets(story) == [("10.0.0.1:7462", "silent")]
    workers.drain(story.cluster, story.cluster.workers["silent"], story.now)
    assert targets(story) == []


def test_an_address_that_a_new_worker_took_over_is_listed_once(story):
    story.join("old", http_address="10.0.0.1:7462")
    story.cut_off("old")
    story.join("new", http_address="10.0.0.1:7462")
    assert targets(story) == [("10.0.0.1:7462", "new")]


def test_a_workers_label_becomes_a_name_that_prometheus_allows(story):
    story.join("a", http_address="[fd00::1]:7462", labels={"cloud.com/zöne": 'east "1"'})
    [group] = target_groups(story.cluster.workers.values())
    assert group["labels"]["__meta_quadriga_label_cloud_com_z_ne"] == 'east "1"'


def test_a_coordinator_lists_a_worker_once_it_has_called(coordinator):
    PlayedAgent(coordinator, "discovered", http_address="10.0.0.9:7462")
    listed = json.loads(coordinator.fetch("/discovery/workers"))
    assert ["10.0.0.9:7462"] in [group["targets"] for group in listed]


@pytest.mark.slow
def test_prometheus_neither_loses_nor_doubles_a_worker_across_a_takeover(
    postgres, start_coordinator, tmp_path
):
    options = ("--database", postgres.empty_database(), "--worker-timeout", "600")
    first, second = start_coordinator(*options), start_coordinator(*options)
    config = shipped_config([first.http_address, second.http_address])
    with (
        dead_address() as early,
        dead_address() as leaver,
        dead_address() as late,
        running_prometheus(tmp_path, config) as prometheus,
    ):

        def wait_for_targets(*addresses):
            expected = sorted(addresses)
            wait_until(lambda: prometheus.targets("quadriga-worker") == expected, expected, 60, 0.2)

        PlayedAgent(first, "early", http_address=early)
        leaving = PlayedAgent(first, "leaver", http_address=leaver)
        wait_for_targets(early, leaver)
        assert first.fetch("/discovery/workers") == second.fetch("/discovery/workers")
        leaving.call(leaving=True)
        wait_for_targets(early)

        first.kill()
        wait_until(second.is_leading, "the standby to take over")
        PlayedAgent(second, "late", http_address=late)
        wait_for_targets(early, late)

"""Evaluation on a real Dask cluster, on the loopback address."""

import json
import os
import signal
import socket

import numpy as np
import pytest

import mcu_core as mcu
from mcu_core.cli import run_command
from mcu_core.runtime import cluster as clusters
from tests.support import small

distributed = pytest.importorskip("distributed", reason="dask[distributed] is not installed")


def local_cluster(workers):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        memory_limit=None,
    )


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2) as started:
        yield started


def test_no_sample_is_lost_or_counted_twice_when_a_worker_dies(cluster):
    build = small.classifier()
    # Samples repeat, so that a scheduler which merged equal tasks would be found out too.
    images = np.tile(small.images(40), (16, 1, 1, 1))
    data = mcu.Dataset.open({"x": images, "labels": np.arange(len(images)) % 6}, build.inputs)
    names, killed = ["numerical", "topk"], []

    with distributed.Client(cluster) as client:
        processes = client.run(os.getpid)

        def kill_a_busy_worker():
            busy = [worker for worker, tasks in client.processing().items() if tasks]
            if not killed:
                killed.append(processes[busy[0]])
                os.kill(killed[0], signal.SIGKILL)

        with clusters.cluster_executor(cluster.scheduler_address) as executor:
            shared = mcu.evaluate(
                build, data, names, "reference", executor=executor, on_sample=kill_a_busy_worker
            )
        assert killed[0] not in client.run(os.getpid).values()
    alone = mcu.evaluate(build, data, names, "reference")
    assert shared[0].figures["samples"] == len(images)
    np.testing.assert_equal([x.figures for x in shared], [x.figures for x in alone])


def test_the_command_line_names_a_scheduler(cluster, tmp_path, capsys):
    np.save(tmp_path / "x.npy", small.images(32))
    command = ["evaluate", str(small.classifier().save(tmp_path / "out")), "--json"]
    command += ["--data", str(tmp_path / "x.npy"), "--simulator", "reference"]
    run_command(command)
    alone = json.loads(capsys.readouterr().out)
    with distributed.Client(cluster) as client, distributed.get_task_stream(client) as stream:
        run_command([*command, "--scheduler", cluster.scheduler_address])
    assert json.loads(capsys.readouterr().out) == alone
    assert len(stream.data) == 16


def test_a_scheduler_that_is_absent_or_has_no_workers_gets_a_clear_error(monkeypatch):
    monkeypatch.setattr(clusters, "_TIMEOUT_SECONDS", 1)
    with socket.socket() as closed, local_cluster(0) as empty:
        closed.bind(("127.0.0.1", 0))
        for address, cause in [
            (f"tcp://127.0.0.1:{closed.getsockname()[1]}", "Cannot reach"),
            ("nonsense://127.0.0.1", "Cannot reach"),
            (empty.scheduler_address, "no workers"),
        ]:
            with pytest.raises(mcu.McuError, match=cause), clusters.cluster_executor(address):
                pass

"""Real processes on loopback. Starting one is dear, so each launch checks several things."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import jaxtrain
from jaxtrain.runs.store.folder import RunFolder
from tests import tiny
from tests.cluster.jobs import HYBRID, JOB, assert_agree_to_rounding, free_port, launch, place
from tests.conftest import ROOT


@pytest.fixture(scope="module")
def base(request):
    return {"mlp": tiny.MLP, "dnw": tiny.DNW}[request.param]


MLP = pytest.mark.parametrize("base", ["mlp"], indirect=True)
BOTH = pytest.mark.parametrize(
    "base", ["mlp", pytest.param("dnw", marks=pytest.mark.long)], indirect=True
)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, base):
    run = tmp_path_factory.mktemp("one")
    jaxtrain.train(tiny.config(base, **JOB), run)
    return run


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory, base):
    run = tmp_path_factory.mktemp("two")
    command = [sys.executable, ROOT / "scripts/launch_local.py", "--processes=2", "--devices=2"]
    subprocess.run([*command, "--", *tiny.flags(base, **HYBRID), f"--workdir={run}"], check=True)
    return run


@pytest.fixture(scope="module")
def preempted(tmp_path_factory, base):
    """Two processes, killed mid-epoch, then killed mid-save, then twice asked to stop."""
    run = tmp_path_factory.mktemp("preempted")
    flags = [*tiny.flags(base, **HYBRID), f"--workdir={run}"]

    statuses, _ = launch("slurm", ["none", "SIGKILL@step=10"], flags)
    assert statuses == [69, -signal.SIGKILL]
    assert RunFolder(run).steps()[-1] in (4, 8)

    statuses, _ = launch("mpi", ["SIGKILL@save=16", "none"], flags)
    assert statuses[0] == -signal.SIGKILL
    assert statuses[1] != 0
    assert (run / "checkpoints/.16.partial").exists()
    assert RunFolder(run).steps()[-1] == 12

    statuses, outputs = launch("flags", ["none", "SIGTERM@compile"], flags)
    assert statuses == [75, 75], outputs
    assert RunFolder(run).steps()[-1] == 12

    statuses, outputs = launch("flags", ["none", "SIGINT@step=17"], flags)
    assert statuses == [75, 75], outputs
    step = RunFolder(run).steps()[-1]
    assert 17 <= step < 33
    assert all(f"Step {step} is saved" in output for output in outputs)
    assert not any("proxy variable" in output for output in outputs)
    return run


@BOTH
def test_two_processes_give_the_losses_of_one(base, two_processes, one_process):
    # Sooner or later, rounding puts the input of one of DNW's ReLUs on the other side of zero. The
    # gradient then jumps, and the runs part. On some processors that happens at step 20.
    assert_agree_to_rounding(two_processes, one_process, epochs=1 if base is tiny.DNW else 3)
    assert tiny.rows(two_processes, "val")[-1]["count"] == 355
    for name in ("train.log", "train.1.log"):
        text = (two_processes / name).read_text()
        assert "processes: 2" in text
        assert "4 × cpu; mesh: replica 2 × fsdp 2" in text


@MLP
@pytest.mark.slow
def test_a_run_that_was_killed_twice_and_preempted_ends_bit_identical(
    base, preempted, two_processes
):
    shutil.copytree(preempted, "run")
    statuses, outputs = launch(
        "torchrun", ["none"] * 2, [*tiny.flags(base, **HYBRID), "--workdir=run"]
    )
    assert statuses == [0, 0], outputs
    np.testing.assert_equal(tiny.saved_arrays("run"), tiny.saved_arrays(two_processes))
    assert tiny.losses("run") == tiny.losses(two_processes)
    assert tiny.rows("run", "val") == tiny.rows(two_processes, "val")
    ours, theirs = (json.loads(Path(r, "summary.json").read_text()) for r in ("run", two_processes))
    assert ours["best"] == theirs["best"]
    assert not list(Path("run/checkpoints").glob(".*"))


@MLP
@pytest.mark.slow
def test_it_continues_on_one_process_with_another_sharding_and_workers(
    base, preempted, one_process
):
    shutil.copytree(preempted, "run")
    jaxtrain.train(tiny.config(base, **JOB, data__workers=1), "run")
    assert_agree_to_rounding("run", one_process)


@MLP
@pytest.mark.long
def test_it_continues_on_four_processes(preempted, one_process):
    shutil.copytree(preempted, "run")
    flags = [*tiny.flags(**JOB, sharding="fsdp"), "--workdir=run"]
    statuses, outputs = launch("slurm", ["none"] * 4, flags)
    assert statuses == [0] * 4, outputs
    assert_agree_to_rounding("run", one_process)


@pytest.mark.slow
def test_an_exception_in_one_process_ends_all_with_its_cause():
    flags = [*tiny.flags(**HYBRID), "--workdir=run"]
    statuses, outputs = launch("flags", ["none", "raise@step=3"], flags)
    assert statuses == [1, 1], outputs
    assert "error: Process 1: RuntimeError: the planted fault" in outputs[0]
    assert "the planted fault" in Path("run/train.log").read_text()
    assert "Traceback" in outputs[1]


@pytest.mark.long
def test_a_long_validation_is_cut_short_and_a_peer_that_is_out_of_memory_or_stuck_is_named():
    # In small batches, the validation lasts long enough for the request to reach both within it.
    flags = [*tiny.flags(**HYBRID | {"eval_batch_size": 4}), "--workdir=run"]
    statuses, outputs = launch("flags", ["SIGUSR1@validation=11", "none"], flags)
    assert statuses == [75, 75], outputs
    assert RunFolder("run").checkpoint(11).record.validation_pending

    statuses, outputs = launch("flags", ["none", "exhaust@step=12"], flags)
    assert statuses == [2, 2], outputs
    assert all("raise 'accum_steps'" in text for text in outputs)

    statuses, outputs = launch("flags", ["none", "hang@step=13"], flags)
    assert statuses == [1, 1], outputs
    assert all("stood still for 3 s, and is waiting for process 1" in text for text in outputs)
    assert [row["step"] for row in tiny.rows("run", "val")] == [11]


@pytest.mark.slow
def test_processes_meet_despite_a_proxy_and_report_a_folder_that_is_not_shared(monkeypatch):
    folders = [["--workdir=here"], ["--workdir=there"]]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.delenv("no_proxy", raising=False)
        statuses, outputs = launch("flags", ["none"] * 2, tiny.flags(), folders)
    assert statuses == [2, 2], outputs
    assert all("on storage that every host shares" in output for output in outputs)
    assert not any("Traceback" in output for output in outputs)


@pytest.mark.slow
def test_a_missing_peer_is_reported():
    _, placing = place("flags", 0, 2, free_port())
    command = [
        sys.executable,
        "-m",
        "jaxtrain.main",
        *tiny.flags(),
        *placing,
        "--startup_timeout=1",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 69
    assert "not all 2 processes from flags arrived" in result.stderr


def test_a_taken_port_is_reported(capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, placing = place("flags", 0, 2, server.getsockname()[1])
        assert tiny.command("train", *tiny.flags(), *placing) == 69
    assert "cannot listen on port" in capsys.readouterr().err


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_a_process_that_waits_for_its_peers_heeds_sigterm():
    _, placing = place("flags", 0, 2, port := free_port())
    process = psutil.Popen([sys.executable, "-m", "jaxtrain.main", *tiny.flags(), *placing])
    try:
        wait_until(lambda: any(c.laddr.port == port for c in process.net_connections("inet")))
        process.terminate()
        assert process.wait(timeout=60) == 75
    finally:
        if not is_gone(process):
            process.kill()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_single_process_with_workers_is_locked_killed_and_interrupted(capsys):
    flags = [*tiny.flags(**JOB | {"steps": 10**6, "data__workers": 1}), "--workdir=run"]

    def start(after):
        """In a group of its own, which stands for a terminal's."""
        command = [sys.executable, "-m", "jaxtrain.main", *flags]
        process = psutil.Popen(command, start_new_session=True)
        wait_until(lambda: max(RunFolder("run").steps(), default=0) > after or is_gone(process))
        return process

    def assert_nothing_is_left(family, shared):
        assert family
        wait_until(lambda: all(map(is_gone, family)))
        # Some may belong to a test that runs beside this one, and those go when it ends.
        wait_until(lambda: not any(path.exists() for path in shared))

    shared_before = set(Path("/dev/shm").iterdir())
    process = start(after=0)
    try:
        assert not process.net_connections("inet")
        assert tiny.command("train", *flags, "--overwrite") == 69
        assert f"in use by process {process.pid}" in capsys.readouterr().err
        family = process.children(recursive=True)
        shared = set(Path("/dev/shm").iterdir()) - shared_before
    finally:
        process.kill()
    process.wait()
    assert_nothing_is_left(family, shared)

    process = start(after=RunFolder("run").steps()[-1])  # the dead run's lock is no obstacle
    try:
        family = process.children(recursive=True)
        shared = set(Path("/dev/shm").iterdir()) - shared_before
        (worker,) = (child for child in family if "spawn_main" in " ".join(child.cmdline()))
        ignored = Path(f"/proc/{worker.pid}/status").read_text().split("SigIgn:")[1].split()[0]
        assert int(ignored, 16) >> (signal.SIGUSR1 - 1) & 1
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(timeout=200) == 75
    finally:
        if not is_gone(process):
            process.kill()
    assert_nothing_is_left(family, shared)
    steps = [row["step"] for row in tiny.rows("run", "train")]
    assert steps == list(range(1, RunFolder("run").steps()[-1] + 1))

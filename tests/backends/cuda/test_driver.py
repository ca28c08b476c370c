"""Machines with and without a GPU that JAX can use."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

import jaxtrain
from jaxtrain.backends.cuda import driver
from tests import tiny


@pytest.fixture
def unused_gpu(monkeypatch):
    monkeypatch.setattr(driver, "_platforms", lambda: "")
    monkeypatch.setattr(driver, "has_gpu", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_gpu_that_the_plugin_cannot_use_is_refused(unused_gpu, monkeypatch):
    monkeypatch.setattr(driver, "plugin_release", lambda: 13)
    with pytest.raises(jaxtrain.UsageError, match=r"cannot use it.*JAX_PLATFORMS=cpu"):
        jaxtrain.train(tiny.config(), "run")
    assert not Path("run").exists()


def test_without_the_plugin_the_cpu_is_announced_unless_it_was_chosen(
    unused_gpu, monkeypatch, capsys
):
    monkeypatch.setattr(driver, "plugin_release", lambda: None)
    driver.check_cpu_is_meant()
    assert "this run trains on the CPU" in capsys.readouterr().err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    driver.check_cpu_is_meant()
    assert not capsys.readouterr().err


def test_the_plugin_is_quiet_on_a_machine_without_a_gpu():
    code = """
from jaxtrain.backends.cuda import driver
driver.has_gpu = lambda: False
driver.skip_idle_plugin()
from jaxtrain.backends.cuda.targets import Target
print(Target.parse("H100:2").hosts()[0][1].device_kind)
"""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert b"H100" in done.stdout and b"Traceback" not in done.stderr


def test_gpus_are_known_by_their_uuids(unused_gpu, monkeypatch):
    source = """
        int cuInit(unsigned flags) { return 0; }
        int cuDeviceGetCount(int *count) { *count = 2; return 0; }
        int cuDeviceGet(int *device, int index) { *device = 5 + index; return 0; }
        int cuDeviceGetUuid_v2(char *name, int device) { name[15] = device; return 0; }
    """
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", "cuda.so"], input=source.encode(), check=True
    )
    stand_in = ctypes.CDLL(str(Path("cuda.so").resolve()))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: stand_in)
    assert driver.usable_gpus() == [f"GPU-00000000-0000-0000-0000-00000000000{n}" for n in (5, 6)]

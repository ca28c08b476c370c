"""Four virtual CPU devices, no network, and compiled programs shared between tests."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Through the environment, before JAX is imported, so that child processes get the same.
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="4",
    JAX_COMPILATION_CACHE_DIR=str(ROOT / ".pytest_cache" / "xla"),
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.2",
    XLA_FLAGS="--xla_backend_optimization_level=0",  # tiny models spend their time compiling
    PYTHONPATH=str(ROOT),
    XDG_STATE_HOME=str(ROOT / ".pytest_cache" / "state"),
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    NO_GCE_CHECK="true",
)

import hypothesis  # noqa: E402

from tests import strict  # noqa: E402

strict.check_shapes()
strict.guard_the_step()

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    text = "also run what repeats other tests at a larger size, and compile every variant"
    parser.addoption("--thorough", action="store_true", help=text)


@pytest.fixture(autouse=True)
def _own_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

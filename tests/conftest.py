import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Workers, and the commands that tests start, share compilations, and leave the user's own cache alone.
_CACHE = tempfile.TemporaryDirectory(prefix="jaxdrift-tests-")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _CACHE.name)
os.environ |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05", "JAX_ENABLE_X64": "1", "MPLBACKEND": "agg"}
os.environ |= {"JAX_NUMPY_RANK_PROMOTION": "raise", "JAX_NUMPY_DTYPE_PROMOTION": "strict", "PYTHONPATH": str(ROOT)}
# Each process would otherwise take three quarters of a card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XDG_CACHE_HOME", _CACHE.name)


def pytest_configure(config):
    if not config.getoption("numprocesses", None):
        import jaxdrift
        from tests import shapes

        shapes.check_package(jaxdrift)
    # Searching JAX's modules and caches for cycles took a tenth of the time.
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True, scope="module")
def _release_programs(pytestconfig):
    """Each compiled program holds memory maps, and the exhaustive tests compile thousands."""
    import jax

    yield
    if pytestconfig.getoption("markexpr") != "not exhaustive":
        jax.clear_caches()


@pytest.fixture
def float32():
    import jax

    with jax.enable_x64(False):
        yield


@pytest.fixture
def on_cpu(monkeypatch):
    """For a test of the CPU's own kernels or devices, here and in any process that it starts."""
    import jax

    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def python():
    """Run code in a new interpreter, and return what it prints."""

    def run(code, **environment):
        done = subprocess.run(
            [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    return run


@pytest.fixture
def compilations():
    """A list that grows whenever JAX hands a program to the compiler."""
    import jax

    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)

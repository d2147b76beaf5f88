import importlib.metadata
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
os.environ["PYTHONPATH"] = str(ROOT)

# Most of the tests' time is compilation, which these options cut to a third. `XLA_FLAGS= scripts/test` leaves them out.
_QUICK = {"xla_backend_optimization_level": (0, 3)}
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _QUICK["xla_cpu_use_fusion_emitters"] = (False, True)
os.environ.setdefault("XLA_FLAGS", " ".join(f"--{name}={quick}".lower() for name, (quick, _) in _QUICK.items()))


@pytest.fixture
def optimised():
    """`jax.jit` with the compiler that users get, for tests that depend on how it rounds or that run long."""
    import jax

    return lambda function: jax.jit(function, compiler_options={name: usual for name, (_, usual) in _QUICK.items()})


@pytest.fixture
def float32():
    import jax

    with jax.enable_x64(False):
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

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

# Most of the tests' time is compilation, which these cut to a third. FULL_COMPILER=1 leaves them out.
_QUICK = not os.environ.get("FULL_COMPILER")
_OLD_EMITTERS = _QUICK and importlib.metadata.version("jaxlib").startswith("0.10.")
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(_QUICK)
if _OLD_EMITTERS:
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"


@pytest.fixture
def optimised():
    """Optimise what this test compiles, because it runs for longer than it compiles."""
    import jax

    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", _QUICK)


@pytest.fixture
def users_jit(optimised):
    """`jax.jit` with the very compiler that users get, for tests that depend on how it rounds."""
    import jax

    options = {"xla_cpu_use_fusion_emitters": True} if _OLD_EMITTERS else {}
    return lambda function: jax.jit(function, compiler_options=options)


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

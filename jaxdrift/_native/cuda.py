"""The CUDA kernels. Each rule's are built at their first use, for the cards at hand, and are kept in a cache."""

import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import jax

from jaxdrift._native.library import Library, NoKernels, load

_FOLDER = Path(__file__).parent
_NORMS = {"1": "Norm::kOne", "2": "Norm::kTwo", "inf": "Norm::kInfinity"}
# The C++ type of each rule that a GPU has kernels for.
RULES = {"line round": "LineRound", "line stencil": "Euler<Line>", "softened line stencil": "Euler<SoftenedLine>"}
RULES |= {f"plane round {p}": f"PlaneRound<{norm}>" for p, norm in _NORMS.items()}
RULES |= {f"plane stencil {p}": f"Euler<Plane<{norm}>>" for p, norm in _NORMS.items()}
RULES |= {f"softened plane stencil {p}": f"Euler<SoftenedPlane<{norm}>>" for p, norm in _NORMS.items()}
# Diagnostic 1675 objects to GCC's pragmas, which tune the loops for a CPU.
_FLAGS = "-std=c++17 -shared -DNDEBUG -DVECTOR_BYTES=0 -Xcompiler=-fPIC,-fvisibility=hidden --expt-relaxed-constexpr"
_FLAGS += " -diag-suppress=1675"
# The sizes of block that are used. The largest is `kMostThreads` in cuda.cu.
THREADS = (32, 64, 128, 256)
_CELLS_PER_THREAD = 4


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxdrift"


def cards() -> list[jax.Device]:
    """One of each kind of NVIDIA's cards that this process can use."""
    try:
        return list({device.device_kind: device for device in jax.local_devices(backend="cuda")}.values())
    except RuntimeError:
        return []


def threads_for(cells: int) -> int:
    return max((count for count in THREADS if count * _CELLS_PER_THREAD <= cells), default=THREADS[0])


def find_nvcc() -> Path:
    """The compiler that `jax[cuda13]` installs, or else a toolkit's."""
    wheels = getattr(find_spec("nvidia"), "submodule_search_locations", [])
    folders = [f"{folder}/cu13/bin" for folder in wheels]
    folders += [f"{os.environ[name]}/bin" for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    nvcc = shutil.which("nvcc", path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if nvcc is None:
        raise NoKernels(
            "the CUDA kernels need nvcc, and there is none; install jaxdrift[cuda], which brings it, or with CUDA 12 "
            "put a toolkit's nvcc on the PATH"
        )
    if shutil.which(os.environ.get("NVCC_CCBIN", "g++")) is None:
        raise NoKernels("the CUDA kernels need a C++ compiler, and there is no g++; install it, or set NVCC_CCBIN")
    return Path(nvcc)


def build_command(architectures: list[str]) -> list[str]:
    """nvcc's command for all of the kernels, without its output. An architecture is such as "90"."""
    nvcc = find_nvcc()
    targets = [f"-gencode=arch=compute_{each},code=sm_{each}" for each in architectures]
    folders = ["-isystem", jax.ffi.include_dir(), "-L", str(nvcc.parents[1] / "lib")]
    return [str(nvcc), *_FLAGS.split(), *targets, *folders, str(_FOLDER / "kernels" / "cuda.cu")]


@functools.cache
def _outcome(rule: str, precision: str) -> Library | NoKernels:
    """A failure is remembered too, or every compilation would wait for nvcc to fail again."""
    # With no card, a program can only be compiled and inspected, so any architecture will do.
    architectures = sorted({card.compute_capability.replace(".", "") for card in cards()}) or ["90"]
    real = {"float32": "float", "float64": "double"}[precision]
    try:
        command = [*build_command(architectures), f"-DONLY_RULE={RULES[rule]}", f"-DONLY_REAL={real}"]
        return load(_built(command), "CUDA")
    except (NoKernels, OSError) as cause:
        return NoKernels(str(cause))


def library(rule: str, precision: str) -> Library:
    outcome = _outcome(rule, precision)
    if isinstance(outcome, NoKernels):
        raise outcome
    return outcome


def _built(command: list[str]) -> Path:
    """The file that the command makes, from the cache if its sources and its compiler are as they were."""
    version = subprocess.run([command[0], "--version"], capture_output=True).stdout
    sources = [file.read_bytes() for pattern in ("**/*.h", "**/*.cu") for file in sorted(_FOLDER.glob(pattern))]
    digest = hashlib.sha256(repr((command, version, jax.__version__, sources)).encode()).hexdigest()[:16]
    file = cache_folder() / "kernels" / f"cuda-{digest}.so"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        # Several processes may build at once, and none must load a file that is half written.
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            run = subprocess.run([*command, "-o", f"{folder}/built.so"], capture_output=True, text=True)
            if run.returncode:
                raise NoKernels(f"nvcc could not build the CUDA kernels: {run.stderr.strip()[:400]}")
            Path(folder, "built.so").replace(file)
    return file

"""What can be checked of the CUDA kernels with no card: spills, and which memory they load from."""

import re
import subprocess

from jaxdrift._native import cuda


def faults(report, ptx):
    """`report` is that of ptxas. A kernel's name holds Lb1E if it keeps its window on the chip."""
    spills = re.findall(r"Function properties for (\S+)\s+\d+ bytes stack frame, (\d+) bytes spill stores", report)
    kernels = dict(re.findall(r"(?ms)\.entry (\w+)\((.*?)^}", ptx))
    if not kernels or {name for name, _ in spills} != kernels.keys():
        yield f"found {len(kernels)} kernels in the PTX, and {len(spills)} in the report of ptxas"
    yield from (f"{name} spills {count} bytes" for name, count in spills if int(count))
    for name, code in kernels.items():
        if re.search(r"\bld(\.v\d)?\.[fb](32|64)\b", code):
            yield f"{name} has generic loads"
        # A step reads at least two taps, and a snapshot and the ghost cells read the window too.
        if "Lb1E" in name and len(re.findall(r"\bld\.shared\b", code)) < 5:
            yield f"{name} does not read its window from shared memory"
        if "Line" in name and "sqrt" in code:
            yield f"{name} takes a square root, which no rule on a line needs"


def test_every_kernel_builds_with_no_warning_spill_or_generic_load(tmp_path):
    flags = ["-Xptxas=-v", "-Werror=all-warnings", "--keep", "--keep-dir", tmp_path, "-o", tmp_path / "all.so"]
    built = subprocess.run([*cuda.build_command(["90"]), *flags], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr[-3000:]
    assert list(faults(built.stderr, next(tmp_path.glob("*.ptx")).read_text())) == []

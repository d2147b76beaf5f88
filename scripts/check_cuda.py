"""Builds the CUDA kernels, and checks what can be checked with no card: spills, and which memory they load from."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path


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
    registers = max(map(int, re.findall(r"Used (\d+) registers", report)))
    print(f"{len(kernels)} CUDA kernels, with at most {registers} registers")


with tempfile.TemporaryDirectory() as folder:
    flags = f"-Xptxas=-v -Werror=all-warnings --keep --keep-dir {folder}"
    built = subprocess.run(
        [Path(__file__).with_name("build_kernels"), folder, "-DJAXDRIFT_CPU=OFF", "-DJAXDRIFT_CUDA=ON"],
        env={"CUDAARCHS": "90"} | os.environ | {"CUDAFLAGS": flags, "PYTHON": sys.executable},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if built.returncode:
        sys.exit(built.stdout)
    sys.exit("\n".join(faults(built.stdout, next(Path(folder).glob("*.ptx")).read_text())) or None)

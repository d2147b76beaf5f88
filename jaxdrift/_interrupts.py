"""Ctrl-C while the command is still importing JAX, which is before any of its own code can catch it.

The package imports this first. It does nothing unless the package is being run as the command.
"""

import os
import signal
import sys
from typing import Any


def _leave(*_: Any) -> None:
    os.write(2, b"Interrupted\n")
    os._exit(130)


def imports_are_done() -> None:
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


# While `python -m` looks for its module, the first argument is "-m".
_program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else os.path.basename("".join(sys.argv[:1]))
if _program == "jaxdrift" and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _leave)

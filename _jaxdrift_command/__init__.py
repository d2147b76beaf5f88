"""The start of the `jaxdrift` command. It lies outside the package, so that it runs before JAX is imported."""

import os
import signal


def _leave(*_: object) -> None:
    # An exception in the middle of an import can be swallowed, or come out as another.
    os.write(2, b"Interrupted\n")
    os._exit(130)


def main() -> None:
    before = signal.getsignal(signal.SIGINT)
    if before is signal.default_int_handler:
        signal.signal(signal.SIGINT, _leave)
    from jaxdrift._cli import app

    signal.signal(signal.SIGINT, before)
    app.main()

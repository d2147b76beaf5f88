"""Several processes that share a sweep."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Int

from jaxdrift._sweep.ledger import Ledger

Owners = Int[np.ndarray, " games"]

_WORKING, _DONE, _FAILED = range(3)
_SECONDS_BETWEEN_ROLL_CALLS = 0.5


class PartnerLost(ConnectionError):
    pass


def deal(ledger: Ledger) -> Owners:
    """The process that solves each game. Each gets an equal share of every kind, and of every number of rounds."""
    owners, dealt = np.zeros_like(ledger.status), 0
    for group in ledger.groups if jax.process_count() > 1 else ():
        for entry in group.choices.get("rounds", [0]):
            members = ledger.description.places(group.choices | {"rounds": [entry]})
            owners[members] = (dealt + np.arange(len(members))) % jax.process_count()
            dealt += len(members)
    return owners


def share(ledger: Ledger, owners: Owners) -> None:
    """Give every process the results of all. Each game comes from the process that owns it."""
    if jax.process_count() == 1:
        return
    owned = [np.flatnonzero(owners == process) for process in range(jax.process_count())]
    padded = np.resize(np.append(owned[jax.process_index()], 0), len(owned[0]))
    gathered = multihost_utils.process_allgather(ledger.entries(padded))
    for process, places in enumerate(owned):
        ledger.enter(places, {name: values[process, : len(places)] for name, values in gathered.items()})


@contextlib.contextmanager
def together() -> Iterator[Callable[[], None]]:
    """No process leaves the block until all have finished it. It gives a function that raises if another has failed.

    A collective gives up on a process that is long in coming, so a thread answers short roll calls in the meantime.
    """
    if jax.process_count() == 1:
        yield lambda: None
        return
    # JAX's preemption service takes SIGTERM behind Python's back, and swallows it. The journal makes it safe to die.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    state, finished = _WORKING, threading.Event()

    def roll_call() -> Int[np.ndarray, " processes"]:
        try:
            return multihost_utils.process_allgather(np.int32(state))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise PartnerLost("another process of this sweep has ended; start them all again to resume") from error

    def roll_calls() -> None:
        while not ((states := roll_call()) == _DONE).all():
            if (states == _FAILED).any():
                raise RuntimeError(f"process {np.argmax(states == _FAILED)} of this sweep failed; see its error")
            finished.wait(_SECONDS_BETWEEN_ROLL_CALLS)

    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(roll_calls)
        try:
            yield lambda: calls.result() if calls.done() else None
            state = _DONE
        except BaseException:
            state = _FAILED
            raise
        finally:
            finished.set()
        calls.result()

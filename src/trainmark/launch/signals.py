"""Turns the signals that end a run into a request to stop between two writes."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Slurm's and OAR's warnings of an allocation's end are USR1 and USR2.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class StoppedError(Exception):
    """The run must end early. The message says why."""


class Stop:
    """Remembers the first signal that asks the run to stop, so that the driver can stop at a safe point."""

    def __init__(self) -> None:
        self.cause: str | None = None

    def listen(self) -> "Stop":
        """Install the signal handlers, and return this object."""
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                signal.signal(number, self._handle)
        return self

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.cause = self.cause or signal.Signals(number).name

    def check(self) -> None:
        """Raise StoppedError if a signal has arrived."""
        if self.cause:
            raise StoppedError(f"Stopped by {self.cause}")


def _may_defer(number: signal.Signals) -> bool:
    handler = signal.getsignal(number)  # None if it was not set from Python, and so could not be put back
    return handler not in (signal.SIG_IGN, None) if number == signal.SIGINT else handler == signal.SIG_DFL


@contextlib.contextmanager
def deferred_signals() -> Iterator[Stop]:
    """Yield a Stop for a run inside another program, and put that program's handlers back afterwards.

    It hears Ctrl-C and the signals that would kill the process, but no other that the program handles or
    ignores. When the block has ended, Ctrl-C raises KeyboardInterrupt, and the others kill the process after
    all. Python gives signals only to the main thread, so in another one it hears nothing.
    """
    stop, arrived = Stop(), []

    def handle(number: int, frame: FrameType | None) -> None:
        arrived.append(number)
        stop.cause = signal.Signals(arrived[0]).name

    is_main = threading.current_thread() is threading.main_thread()
    try:
        with contextlib.ExitStack() as restore:
            for number in filter(_may_defer, _SIGNALS if is_main else ()):
                restore.callback(signal.signal, number, signal.getsignal(number))
                signal.signal(number, handle)
            yield stop
    finally:
        for fatal in (number for number in arrived if number != signal.SIGINT):
            signal.raise_signal(fatal)
        if signal.SIGINT in arrived:
            raise KeyboardInterrupt

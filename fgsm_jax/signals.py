"""SIGTERM and Ctrl-C, which end a command with the status 143 or 130 whenever they arrive."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fgsm_jax.errors import Interrupted

_STOPS = (signal.SIGINT, signal.SIGTERM)


def guard_start_up() -> None:
    """Lets the command line exit at once while it is importing, when there is nothing to save."""
    if sys.argv[:1] == ["-m"] and {"fgsm_jax.main", "-mfgsm_jax.main"} & set(sys.orig_argv):
        for number in _STOPS:
            signal.signal(number, lambda received, frame: os._exit(128 + received))


@contextlib.contextmanager
def raised() -> Iterator[None]:
    """Turns either signal into `Interrupted`, also where a library wraps or drops the exception."""
    received: list[int] = []
    usual_hook = sys.unraisablehook

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise Interrupted(number, "")

    def send_again(dropped: Any) -> None:
        # Python ignores an exception in a finaliser, such as JAX's garbage-collection hook.
        if isinstance(dropped.exc_value, Interrupted):
            threading.Timer(0.05, os.kill, (os.getpid(), received[-1])).start()
        else:
            usual_hook(dropped)

    sys.unraisablehook = send_again
    try:
        with _handled_by(interrupt):
            yield
    except Exception as error:
        if received:
            raise Interrupted(received[0], "") from error
        raise
    finally:
        if sys.unraisablehook is send_again:
            sys.unraisablehook = usual_hook
    if received:
        raise Interrupted(received[0], "")


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Collects the signals so that training can save first. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with _handled_by(note):
        yield received
    if received:
        raise Interrupted(received[0], "Training is finished and saved.")


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in _STOPS if in_main_thread}
    try:
        yield
    finally:
        for number, usual in previous.items():
            signal.signal(number, usual or signal.SIG_DFL)

"""The failures that a user can act on. The command line prints them without a traceback."""

import contextlib
import difflib
import importlib
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import ModuleType

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(__file__) + os.sep,
    "<frozen",
)


class InputError(ValueError):
    """A config, file or argument is unusable. Raised before any long work."""


class RunError(RuntimeError):
    """A run had to stop. Whatever it had saved is intact."""


class Interrupted(KeyboardInterrupt):
    """SIGTERM or Ctrl-C ended a run, which saved its work first."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, which offers the nearest real one."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0)[0]
    choices = f" The choices are: {', '.join(names)}." if len(names) <= 40 else ""
    return InputError(f"Unknown {kind} {name!r}. Did you mean {nearest!r}?{choices}")


def import_extra(module: str, install: str) -> ModuleType:
    """Imports an optional dependency, or says how to install or repair it."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # A package that clashes with another can fail in any way.
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == module
        state = "is not installed" if is_missing else f"fails to import ({describe(error)})"
        raise InputError(f"This needs {module}, which {state}. Run: {install}") from error


def describe(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300]}"


@contextlib.contextmanager
def blaming(subject: str, advice: str = "") -> Iterator[None]:
    """Reports a failure in a user's own code as bad input, with the line at which it arose."""
    try:
        yield
    except (InputError, RunError, MemoryError):
        raise
    except Exception as error:  # The code is the user's, so it can fail in any way.
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
        place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
        raise InputError(f"{subject} failed{place}: {describe(error)} {advice}".strip()) from error

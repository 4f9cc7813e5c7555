"""The command line: `python -m fgsm_jax.main`."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence

from fgsm_jax import devices, signals
from fgsm_jax.cli import flags
from fgsm_jax.errors import InputError, Interrupted, RunError
from fgsm_jax.evaluation.checks import RobustnessWarning


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    devices.prepare()
    try:
        with signals.raised(), warnings.catch_warnings():
            # The result table shows them.
            warnings.simplefilter("ignore", RobustnessWarning)
            arguments = flags.parse(sys.argv[1:] if argv is None else argv)
            arguments.command(arguments)
    except (InputError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as stop:
        print(f"Stopped. {stop} The same command resumes.".replace("  ", " "), file=sys.stderr)
        return 128 + (stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT)
    return 0


if __name__ == "__main__":
    if status := main():
        # A normal exit would wait for hosts that are gone, and crashes if XLA is still compiling.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)

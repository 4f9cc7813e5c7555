"""Log lines and progress bars, which only the first host shows."""

import io
import sys
from typing import Any

from tqdm import tqdm

from fgsm_jax import hosts

_SECONDS_BETWEEN_LOGGED_BARS = 30


class _LogLines(io.TextIOBase):
    """Gives each redrawing of a bar a line of its own."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


def say(message: str) -> None:
    if hosts.is_first():
        tqdm.write(message, file=sys.stderr)


def progress(description: str, total: int, **options: Any) -> tqdm:
    """A bar with the time left. In a log file it is a line twice a minute."""
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        options |= {"delay": 0.5, "dynamic_ncols": True}
    else:
        pause = _SECONDS_BETWEEN_LOGGED_BARS
        options |= {"file": _LogLines(), "delay": pause, "mininterval": pause, "maxinterval": pause}
    return tqdm(desc=description, total=total, disable=not hosts.is_first(), leave=False, **options)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 3600:.1f} hours" if seconds >= 5400 else f"{seconds / 60:.0f} minutes"

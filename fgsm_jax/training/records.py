"""What a run shows as it goes: log lines, metrics.jsonl, TensorBoard events and curves.png."""

import contextlib
import io
import json
import math
import time
from typing import Any

from etils import epath
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from fgsm_jax import console, files, hosts
from fgsm_jax.errors import RunError
from fgsm_jax.training import collapse
from fgsm_jax.training.collapse import History

METRICS = "metrics.jsonl"
_EVENTS = "events.out.tfevents.{}.fgsm_jax"
_SECONDS_BETWEEN_PLOTS = 60


class Records(contextlib.AbstractContextManager["Records"]):
    """Mirrors the history in files, which each launch writes anew, so that no epoch repeats."""

    def __init__(self, workdir: epath.Path) -> None:
        self._workdir = workdir
        self._history: History = []
        self._lines: list[str] = []
        self._events_file = workdir / _EVENTS.format(int(time.time()))
        self._events = io.BytesIO()
        self._plotted_at = time.monotonic()

    def __exit__(self, kind: object, *exception: object) -> None:
        # After a full disk, the error already on its way says more than a second one would.
        with contextlib.suppress(*([OSError, RunError] if kind else [])):
            if self._history:
                self._plot()

    def write(self, history: History) -> None:
        if not hosts.is_first():
            return
        self._history, writer = history, RecordWriter(self._events)
        written_bytes = self._events.tell()
        if not written_bytes:
            for old in list(self._workdir.glob(_EVENTS.format("*"))):
                old.unlink()
            writer.write(event_pb2.Event(file_version="brain.Event:2").SerializeToString())
        for row in history[len(self._lines) :]:
            self._lines.append(_line(row))
            event = event_pb2.Event(wall_time=time.time(), step=row["epoch"])
            for name in row.keys() - {"epoch"}:
                event.summary.value.add(tag=name, simple_value=row[name])
            writer.write(event.SerializeToString())
        files.write(self._workdir / METRICS, "".join(self._lines))
        if written_bytes and not files.is_remote(self._workdir):
            # TensorBoard keeps the file open, and would not see one that replaced it.
            files.append(self._events_file, self._events.getvalue()[written_bytes:])
        else:
            files.write(self._events_file, self._events.getvalue())
        if history and time.monotonic() - self._plotted_at > _SECONDS_BETWEEN_PLOTS:
            self._plot()

    def _plot(self) -> None:
        from fgsm_jax.training import curves  # Matplotlib is slow to import.

        curves.draw(self._history).write(self._workdir / "curves.png")
        self._plotted_at = time.monotonic()


def announce(history: History, epochs: int, monitored: str | None) -> None:
    """Logs the last epoch. `monitored` says which images its accuracies are of."""
    row = history[-1]
    line = f"epoch {row['epoch']}/{epochs}  loss {row['loss']:.4f}  {row['train_seconds']:.1f} s"
    if monitored:
        line += (
            f"  on {monitored}: clean {row['clean_accuracy']:.1%}"
            f"  FGSM {row['fgsm_accuracy']:.1%}  PGD-10 {row['pgd_accuracy']:.1%}"
        )
    console.say(line)
    if collapse.onset(history) == row["epoch"]:
        console.say(
            f"Warning: catastrophic overfitting at epoch {row['epoch']}. Accuracy under PGD "
            "has collapsed."
        )
    if collapse.recovery_epoch(history) == row["epoch"]:
        console.say(f"Accuracy under PGD has recovered at epoch {row['epoch']}.")


def read(workdir: epath.Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, as far as they are whole."""
    rows: list[dict[str, Any]] = []
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
        for line in (workdir / METRICS).read_bytes().splitlines():
            if (row := json.loads(line))["epoch"] != len(rows) + 1:
                break
            rows.append(row)
    return rows


def repair(workdir: epath.Path, history: History) -> None:
    """Writes the files again from a checkpoint's history, if one is missing or cut short."""
    is_whole = list(map(_line, read(workdir))) == list(map(_line, history))
    if not (is_whole and (workdir / "curves.png").exists()):
        with Records(workdir) as records:
            records.write(history)


def _line(row: Any) -> str:
    # JSON has no NaN.
    finite = {name: x if x is None or math.isfinite(x) else None for name, x in row.items()}
    return json.dumps(finite) + "\n"

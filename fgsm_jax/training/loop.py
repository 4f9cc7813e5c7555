"""Epochs, with the monitor, checkpoints and a clean stop on a signal."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from fgsm_jax import console, hosts, scratch, signals
from fgsm_jax.errors import Interrupted, RunError
from fgsm_jax.models.network import Variables
from fgsm_jax.training import collapse, monitor, records
from fgsm_jax.training.checkpoints import Checkpoints, Progress, Snapshot
from fgsm_jax.training.engine import Engine

_SECONDS_PER_CALL = 8
_STEPS_BETWEEN_AGREEMENTS = 64


def is_finished(progress: Progress, epochs: int, stop_on_collapse: bool) -> bool:
    collapsed = collapse.onset(progress.history) is not None
    return len(progress.history) >= epochs or (stop_on_collapse and collapsed)


@dataclasses.dataclass
class Loop:
    """Trains in a workdir, from its newest checkpoint if it has one."""

    engine: Engine
    monitor: monitor.Monitor | None
    workdir: epath.Path
    checkpoint_seconds: float
    stop_on_collapse: bool
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = ()

    def run(self, initial: Variables | None = None) -> Progress:
        trainer = self.engine.trainer
        with (
            scratch.reused(),
            signals.deferred() as self._signals,
            Checkpoints(self.workdir / "checkpoints") as self._checkpoints,
            records.Records(self.workdir) as log,
        ):
            self._now = self._checkpoints.restore(self.engine.template) or self._begin(initial)
            progress = self._now.progress
            if progress.step:
                console.say(
                    f"Resuming at step {progress.step}, after {len(progress.history)} epochs."
                )
            log.write(progress.history)
            self._saved_step, self._saved_at, self._count = progress.step, -math.inf, 1
            total = trainer.epochs * trainer.steps_per_epoch
            with console.progress(
                "training", total, initial=progress.step, unit="step"
            ) as self._bar:
                while not is_finished(progress, trainer.epochs, self.stop_on_collapse):
                    self._train_epoch()
                    self._close_epoch()
                    monitored = self.monitor.images if self.monitor else None
                    records.announce(progress.history, trainer.epochs, monitored)
                    log.write(progress.history)
                    self._call_back(progress.history[-1])
                    self._save_if_due(self._saved_at)
            self._save()
        return progress

    def _begin(self, initial: Variables | None) -> Snapshot:
        state = self.engine.init(initial)
        return Snapshot(state, _copy(state.variables), Progress())

    def _train_epoch(self) -> None:
        now, progress = self._now, self._now.progress
        end = (len(progress.history) + 1) * self.engine.trainer.steps_per_epoch
        self._pending: list[Any] = []
        self._timed_from = began = time.monotonic()
        while progress.step < end:
            count = min(self._count, end - progress.step)
            called_at = time.monotonic()
            now.state, scalars = self.engine.advance(now.state, progress.step, count)
            self._pending.append(scalars)
            progress.summed_steps += count
            progress.step += count
            if self.engine.depth > 1:
                # Long calls save little more, and would delay the bar and a signal.
                self._settle()
                seconds = hosts.gather(time.monotonic() - called_at).max() / count
                self._count = int(np.clip(_SECONDS_PER_CALL / seconds, 1, self.engine.depth))
            self._bar.update(count)
            # Hosts wait for each other to agree, so several of them look only now and then.
            cheap = self.engine.depth > 1 or jax.process_count() == 1
            if progress.step < end and (cheap or progress.step % _STEPS_BETWEEN_AGREEMENTS == 0):
                self._save_if_due(max(self._saved_at, began))
        self._settle()

    def _settle(self) -> None:
        """Waits for the steps under way, and books their scalars and time."""
        progress = self._now.progress
        for scalars in jax.device_get(self._pending):
            # One by one, so that the sums do not depend on how the steps were grouped.
            for loss in scalars.pop("loss").tolist():
                progress.loss_sum += loss
            for name, values in scalars.items():
                for value in values.tolist():
                    progress.sums[name] = progress.sums.get(name, 0.0) + value
        self._pending.clear()
        progress.seconds += time.monotonic() - self._timed_from
        self._timed_from = time.monotonic()
        if not math.isfinite(progress.loss_sum):
            raise self._divergence("The loss is")

    def _close_epoch(self) -> None:
        now, progress, trainer = self._now, self._now.progress, self.engine.trainer
        classifier = trainer.classifier(now.state)
        row: dict[str, Any] = {
            "epoch": len(progress.history) + 1,
            "loss": progress.loss_sum / trainer.steps_per_epoch,
            "train_seconds": round(progress.seconds, 3),
            **(self.monitor(classifier) if self.monitor else {}),
            **{name: progress.sums[name] / progress.summed_steps for name in sorted(progress.sums)},
        }
        progress.history.append(row)
        if self.monitor:
            row["collapsed"] = collapse.is_collapsed(progress.history, self.monitor.learned)
        progress.loss_sum = progress.seconds = 0.0
        progress.sums, progress.summed_steps = {}, 0
        if collapse.best_epoch(progress.history) == row["epoch"]:
            now.best = _copy(classifier.variables)

    def _call_back(self, row: dict[str, Any]) -> None:
        try:
            for callback in self.callbacks if hosts.is_first() else ():
                callback(dict(row))
        except Exception:
            # The other hosts would not join in a save.
            if hosts.count() == 1:
                self._save()
            raise

    def _save_if_due(self, since: float) -> None:
        is_due = time.monotonic() - since >= self.checkpoint_seconds
        received, is_due = hosts.gather([max(self._signals, default=0), is_due]).max(axis=0)
        if received or is_due:
            self._save()
        if received:
            raise Interrupted(int(received), f"Saved at step {self._saved_step}.")

    def _save(self) -> None:
        if self._now.progress.step == self._saved_step:
            return
        if self._pending:
            self._settle()
        if not _all_finite(self._now.state.variables):
            raise self._divergence("The weights are")
        self._checkpoints.save(self._now)
        self._saved_step = self._now.progress.step
        self._saved_at = self._timed_from = time.monotonic()

    def _divergence(self, subject: str) -> RunError:
        step = self._saved_step
        kept = (
            f"The last good checkpoint, of step {step}, is kept." if step else "Nothing was saved."
        )
        return RunError(
            f"{subject} not finite by step {self._now.progress.step}, so training has stopped. "
            f"{kept} A lower train.learning_rate or loss weight may help."
        )


@jax.jit
def _copy(tree: Any) -> Any:
    """A copy that outlives the donation of the state."""
    return jax.tree.map(jnp.copy, tree)


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.isfinite(sum(leaf.sum() for leaf in jax.tree.leaves(tree)))

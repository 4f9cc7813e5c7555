"""What an evaluation has found so far. It only grows, so hosts and restarts can merge it."""

import io
import time
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from fgsm_jax import console, files, hosts
from fgsm_jax.errors import InputError
from fgsm_jax.threat import Threat

STANDING, WRONG_WHEN_CLEAN = -1, -2
_ROUNDING = 1e-6
_SECONDS_BETWEEN_SAVES = 30


class Ledger:
    """Verdicts, and the strongest point found for each example.

    Attributes:
        broken_by: For each example, the stage that broke it, or one of the two constants.
        adversarial: The misclassified point of a broken example, and otherwise the point with
            the lowest margin so far.
        finished: For each stage, which runs of which examples ended without success.
        leads: For each stage, the lowest lead of the label that each of those runs reached.
        passes: Of each stage, shared out among the examples that it attacked.
        zero_gradient: Examples for which some run began with a gradient of exactly zero.
        nan_gradient: Examples for which some gradient was not finite.
        own_examples: Those that this host attacks. Their positions alone decide it, so hosts
            whose arithmetic differs still cover every example.
    """

    def __init__(
        self, images: np.ndarray, clean: np.ndarray, threat: Threat, runs: Sequence[int]
    ) -> None:
        self._images, self._threat = images, threat
        self.adversarial = images.copy()
        self._margins = np.full(len(images), np.inf, np.float32)
        self.broken_by = np.where(clean, STANDING, WRONG_WHEN_CLEAN)
        self.finished = [np.zeros((len(images), count), bool) for count in runs]
        self.leads = [np.full(each.shape, np.inf, np.float32) for each in self.finished]
        self.passes = np.zeros((len(runs), len(images)), np.float32)
        self.zero_gradient, self.nan_gradient = np.zeros((2, len(images)), bool)
        self.own_examples = np.arange(len(images))[hosts.index() :: hosts.count()]
        self._file: epath.Path | None = None

    def record(self, stage: int, example: int, image: np.ndarray) -> None:
        """Retires an example, for an image that is known to be misclassified."""
        if self.broken_by[example] == STANDING:
            self._keep(example, image, -np.inf)
            self.broken_by[example] = stage

    def offer(self, examples: np.ndarray, images: np.ndarray, margins: np.ndarray) -> None:
        """Keeps the points that are stronger than any so far, of examples not yet broken."""
        for example, image, margin in zip(examples, images, margins, strict=True):
            if self.broken_by[example] == STANDING and margin < self._margins[example]:
                self._keep(example, image, margin)

    def finish(self, stage: int, examples: Any, runs: np.ndarray, leads: Any = np.inf) -> None:
        """Marks runs as ended without success, or with no leads as skipped."""
        self.finished[stage][examples] |= runs
        known = self.leads[stage][examples]
        self.leads[stage][examples] = np.where(runs, np.fmin(known, leads), known)

    def waiting(self, stage: int) -> np.ndarray:
        """Which runs of which examples are still to be made."""
        return ~self.finished[stage] & (self.broken_by == STANDING)[:, None]

    def robust(self) -> np.ndarray:
        """Which examples have withstood every run of every attack."""
        standing = self.broken_by == STANDING
        for stage, runs in enumerate(self.finished):
            if missed := (standing & ~runs.all(axis=1)).sum():
                raise RuntimeError(f"Attack {stage + 1} did not finish on {missed} examples.")
        return standing

    def _keep(self, example: int, image: np.ndarray, margin: float) -> None:
        distance = self._threat.length((image - self._images[example])[None].astype(float))[0]
        limit = self._threat.eps * (1 + _ROUNDING) + _ROUNDING
        if not (distance <= limit and 0 <= image.min() <= image.max() <= 1):
            raise RuntimeError(f"An attack left the ball, by {distance}, at example {example}.")
        self.adversarial[example], self._margins[example] = image, margin

    def keep_in(self, folder: epath.Path, version: str, identity: dict[str, Any]) -> None:
        """Takes up the progress saved in `folder`, and saves there from now on.

        Saved progress must have the same `identity`: equal texts, and arrays equal up to rounding.
        Progress that is damaged, or from another `version` of the attacks, is passed over.
        """
        for path in sorted(folder.glob("progress-*.npz")):
            try:
                with np.load(io.BytesIO(path.read_bytes())) as archive:
                    saved = dict(archive)
                if str(saved.get("version")) != version:
                    raise ValueError("another version of the attacks wrote it")
            except (ValueError, EOFError, zipfile.BadZipFile) as error:
                console.say(f"Warning: {path} is unusable ({error}), so its work is done again.")
                continue
            if changed := [
                name for name, value in identity.items() if _differ(saved.get(name), value)
            ]:
                raise InputError(
                    f"{folder} holds progress for other {', '.join(changed)}. Use another folder."
                )
            self._merge(saved)
        hosts.wait_for_all()
        self._file = folder / f"progress-{hosts.index()}.npz"
        self._header, self._saved_at = {**identity, "version": version}, time.monotonic()

    def delete_progress(self) -> None:
        """Deletes the saved progress of every host."""
        hosts.wait_for_all()
        if self._file and hosts.is_first():
            delete_progress(self._file.parent)
        hosts.wait_for_all()

    def is_due(self) -> bool:
        return bool(self._file) and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES

    def save(self, if_due: bool = False) -> None:
        if self._file and (not if_due or self.is_due()):
            attacked = np.flatnonzero(self._margins < np.inf)
            files.write_arrays(self._file, **self._header, **self._findings(attacked))
            self._saved_at = time.monotonic()

    def merge_hosts(self) -> None:
        """Gives every host what each has found about its own examples."""
        if hosts.count() == 1:
            return
        # Hosts exchange arrays of one shape, so the shorter shares repeat an example.
        share = np.resize(self.own_examples, -(-len(self._images) // hosts.count()))
        gathered = {name: hosts.gather(value) for name, value in self._findings(share).items()}
        for host in range(hosts.count()):
            self._merge({name: values[host] for name, values in gathered.items()})

    def _findings(self, examples: np.ndarray) -> dict[str, Any]:
        return {
            "examples": examples,
            "images": self.adversarial[examples],
            "margins": self._margins[examples],
            "broken_by": self.broken_by[examples],
            "zero_gradient": self.zero_gradient,
            "nan_gradient": self.nan_gradient,
            **{f"finished_{stage}": runs for stage, runs in enumerate(self.finished)},
            **{f"leads_{stage}": leads for stage, leads in enumerate(self.leads)},
            "passes": self.passes,
        }

    def _merge(self, findings: dict[str, Any]) -> None:
        examples, images, stages = (findings[name] for name in ("examples", "images", "broken_by"))
        for row in np.flatnonzero(stages >= 0):
            self.record(stages[row], examples[row], images[row])
        self.offer(examples, images, findings["margins"])
        self.zero_gradient |= findings["zero_gradient"]
        self.nan_gradient |= findings["nan_gradient"]
        self.passes = np.maximum(self.passes, findings["passes"])
        for stage in range(len(self.finished)):
            self.finish(
                stage, slice(None), findings[f"finished_{stage}"], findings[f"leads_{stage}"]
            )


def delete_progress(directory: epath.Path) -> bool:
    """Deletes the progress files in `directory`, and returns whether there were any."""
    paths = list(directory.glob("progress-*.npz"))
    for path in paths:
        path.unlink(missing_ok=True)
    return bool(paths)


def _differ(saved: np.ndarray | None, value: str | np.ndarray) -> bool:
    if saved is None or isinstance(value, str):
        return saved is None or str(saved) != value
    a, b = (np.nan_to_num(each, posinf=0, neginf=0).astype(float) for each in (saved, value))
    return a.shape != b.shape or bool(np.linalg.norm(a - b) > 1e-2 * np.linalg.norm(b))

"""The GPU measurements in order of worth: `python -m benchmarks.gpu STAGE`.

Each stage ends within --minutes and leaves JSON in --out, also when it is cut short. A
training stage that was cut short goes on when it is run again.
"""

import argparse
import json
import pathlib
import signal
import subprocess
import sys
import time
from typing import Any

import psutil

from benchmarks import harness, run, steps
from benchmarks import race as races

_FIRST_THOUSAND = "--config.eval.size=1000"
_TINY = (
    "model.width=8 model.blocks=1,1 data.train_size=256 train.epochs=2 monitor.size=8 eval.size=2 "
    "eval.suites=pgd-4-1"
)


def _train(name: str, config: str, flags: argparse.Namespace, *words: str, of: str = "") -> None:
    """`of` names the run, if an earlier stage has trained it."""
    workdir = flags.runs / (of or name)
    words += tuple(f"--config.{field}" for field in _TINY.split() if flags.tiny)
    paths = (f"--config.data.dir={flags.data_dir}", f"--workdir={workdir}")
    began = time.monotonic()
    try:
        command = [sys.executable, "-m", "fgsm_jax.main", f"--config=configs/{config}.py", *words]
        subprocess.run([*command, *paths], cwd=harness.ROOT, check=False)
    finally:
        row: dict[str, Any] = {"flags": words, "wall_seconds": time.monotonic() - began}
        for path in (*workdir.glob("*.json"), *workdir.glob("metrics.jsonl")):
            text = path.read_text()
            row[path.name] = text.splitlines() if path.suffix == ".jsonl" else json.loads(text)
        harness.Results(flags.out / f"{name}.json").add(name, row)


def smoke(flags: argparse.Namespace) -> None:
    brief = ("--config.data.train_size=1280", "--config.train.epochs=2", "--config.eval.size=64")
    for precision in ("bfloat16", "float32"):
        words = (*brief, "--config.eval.suites=pgd-10-1", f"--config.train.precision={precision}")
        _train(f"smoke_{precision}", "wrn_str2_smooth", flags, *words)
    run.run(["verdicts"], flags)


def step(flags: argparse.Namespace) -> None:
    run.run(["models"], flags)
    fields = {"model.width": 8} if flags.tiny else {}
    harness.isolated(
        steps.ours, presets="fgsm", fields=fields, budget=1, profile=str(flags.out / "profile")
    )


def attacks(flags: argparse.Namespace) -> None:
    run.run(["attacks"], flags)


def race(flags: argparse.Namespace) -> None:
    results = harness.Results(flags.out / "race.json")
    name, folders = (
        "mnist-0.1" if flags.tiny else "resnet18",
        {"data_dir": str(flags.data_dir), "references": str(flags.references)},
    )
    for side in ("race", "race-torch", "autoattack", "official-0")[: 2 if flags.tiny else None]:
        results.add(side, harness.isolated(races.measure, name=name, side=side, **folders))


def speedrun(flags: argparse.Namespace) -> None:
    """It is scored on held-out images, so that a recipe can be retried without seeing the test."""
    _train("speedrun", "speedrun", flags, "--config.eval.split=validation")


def speedrun_test(flags: argparse.Namespace) -> None:
    words = "--config.eval.suites=autoattack", "--config.eval.size=500"
    _train("speedrun_autoattack", "speedrun", flags, *words, of="speedrun")
    _train("speedrun_race", "speedrun", flags, of="speedrun")


def str2_smooth(flags: argparse.Namespace) -> None:
    _train("str2_smooth", "str2_smooth", flags, _FIRST_THOUSAND)


def collapse(flags: argparse.Namespace) -> None:
    for config in ("fgsm", "mask"):
        words = ("--config.train.epochs=30", "--config.eval.suites=pgd-50-10", _FIRST_THOUSAND)
        _train(f"collapse_{config}", config, flags, *words)


def best(flags: argparse.Namespace) -> None:
    _train("best_single_step", "best_single_step", flags, "--config.eval.suites=race")


def headline(flags: argparse.Namespace) -> None:
    _train("wrn_str2_smooth", "wrn_str2_smooth", flags, _FIRST_THOUSAND)


def tricks(flags: argparse.Namespace) -> None:
    for config in ("mask", "weightnorm"):
        _train(config, config, flags, "--config.eval.suites=pgd-50-10,race", _FIRST_THOUSAND)


def methods(flags: argparse.Namespace) -> None:
    run.run(["costs", "methods", "parts"], flags)


STAGES = {
    each.__name__: each
    for each in (
        *(smoke, step, race, speedrun, speedrun_test, best, attacks),
        *(str2_smooth, collapse, headline, methods, tricks),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--minutes", type=float, default=8.5)
    parser.add_argument("--runs", type=pathlib.Path, default=harness.ROOT / "runs/gpu")
    run.add_flags(parser)
    flags = parser.parse_args()
    flags.runs = flags.runs.absolute()

    def cut_short(*_: object) -> None:
        for child in psutil.Process().children(recursive=True):
            child.terminate()
        time.sleep(15)  # For a run to save.
        sys.exit("The stage was cut short.")

    signal.signal(signal.SIGALRM, cut_short)
    signal.alarm(round(60 * flags.minutes))
    STAGES[flags.stage](flags)


if __name__ == "__main__":
    main()

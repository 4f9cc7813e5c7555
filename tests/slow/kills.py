"""`python -m tests.slow.kills` kills a run 20 times, and compares it with an unbroken one."""

import json
import pathlib
import random
import tempfile
import time

import fgsm_jax
from tests import support

FLAGS = [
    "--config=digits+pgi+ema",
    *support.TINY_FLAGS,
    "--config.data.train_size=1024",
    "--config.train.checkpoint_seconds=0",
    "--config.eval.size=360",
    "--config.eval.suites=fgsm,pgd-50-10",
]


def outcome(workdir):
    lines = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    return (
        fgsm_jax.load(workdir).digest(),
        [{**line, "train_seconds": 0} for line in lines],
        json.loads((workdir / "results.json").read_text()),
    )


def kill_and_compare(folder, kills):
    """The last kill falls in the evaluation, and the others amid steps, checkpoints and logs."""
    flags, rng = [*FLAGS, f"--config.train.epochs={5 * kills}"], random.Random(0)
    status, output = support.command(*flags, f"--workdir={folder / 'unbroken'}")
    assert status == 0, output
    for number in range(1, kills + 1):
        cue = f"epoch {5 * kills}/" if number == kills else "epoch"
        with support.start_command(*flags, f"--workdir={folder / 'killed'}") as process:
            assert any(line.startswith(cue) for line in process.stdout)
            time.sleep(rng.uniform(0, 0.3) + 0.5 * (number == kills))
            process.kill()
        assert process.returncode == -9
    status, output = support.command(*flags, f"--workdir={folder / 'killed'}")
    assert status == 0, output
    assert outcome(folder / "killed") == outcome(folder / "unbroken")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kill_and_compare(pathlib.Path(scratch), 20)
    print("After 20 kills the weights, log and results equal the unbroken run's.")

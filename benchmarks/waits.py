"""What a user waits for besides steps and attacks."""

import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

import fgsm_jax
from benchmarks import harness


def commands(fields: dict[str, Any]) -> dict[str, float]:
    """Whole commands, for a run of one step."""
    one_step = {
        "data.train_size": 128,
        "train.epochs": 1,
        "monitor.size": 0,
        "eval.suites": "",
        "eval.size": 8,
    }
    flags = [f"--config.{name}={value}" for name, value in (fields | one_step).items()]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"XDG_CACHE_HOME": folder, "PYTHONPATH": str(harness.ROOT)}

        def timed(*words: str, until: str | None = None) -> float:
            def wait() -> None:
                any(until and line.startswith(until) for line in process.stdout)

            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            with subprocess.Popen(
                [sys.executable, *words], cwd=folder, env=environment, **streams
            ) as process:
                seconds = harness.seconds(wait)
                process.communicate()
            if process.returncode:
                raise RuntimeError(f"{words} failed")
            return seconds

        train = ("-m", "fgsm_jax.main", "--config=fgsm", *flags)
        return {
            "import fgsm_jax": timed("-c", "import fgsm_jax"),
            "import torch": timed("-c", "import torch"),
            "to the end of the first step, cold cache": timed(
                *train, "--workdir=a", until="epoch 1"
            ),
            "the same, warm cache": timed(*train, "--workdir=b", until="epoch 1"),
            "printing a finished run": timed(*train, "--workdir=a"),
            "export": timed("-m", "fgsm_jax.main", "export", "a"),
        }


def evaluations(data_dir: str, count: int) -> dict[str, float]:
    """Ways to evaluate the shipped model, each with what it alone has to compile."""
    from fgsm_jax.bridge import official

    model = fgsm_jax.load(harness.SHIPPED_MODEL)
    config = fgsm_jax.override(fgsm_jax.compose(), {"data.dir": data_dir})
    images, labels = fgsm_jax.load_data(config).test.part(slice(count))
    words = [sys.executable, "-m", "fgsm_jax.main", "evaluate", harness.SHIPPED_MODEL]
    words += ["--suite=race", f"--config.eval.size={count}", f"--config.data.dir={data_dir}"]

    def command() -> None:
        with tempfile.TemporaryDirectory() as out:
            subprocess.run([*words, f"--out={out}"], check=True, capture_output=True)

    def attack(suite: Any, target: Any = model) -> Callable[[], Any]:
        return lambda: fgsm_jax.evaluate(target, images, labels, eps=8 / 255, suite=suite)

    actions = {
        "`race` from the command line, cold cache": command,
        "the same, warm cache": command,
        "`race` from Python, warm cache": attack("race"),
        "`race` on the model's PyTorch form": attack("race", official.twin(model)),
        "`cw-20-1`": attack("cw-20-1"),
        "a transfer attack": attack(fgsm_jax.Transfer(source=model)),
        "the loss surface": lambda: fgsm_jax.loss_surface(model, images, labels, eps=8 / 255),
    }
    return {name: harness.seconds(action) for name, action in actions.items()}


def calls(fields: dict[str, Any], images: int) -> dict[str, float]:
    """The same kinds of work, from Python."""
    from fgsm_jax import devices, files, scratch
    from fgsm_jax.training import checkpoints, monitor
    from fgsm_jax.training.engine import Engine

    config, times = fgsm_jax.override(fgsm_jax.compose(), fields), {}
    times["loading CIFAR-10"] = harness.seconds(lambda: fgsm_jax.load_data(config))
    data, mesh = fgsm_jax.load_data(config), devices.mesh_of()
    engine = Engine(fgsm_jax.make_trainer(config, data), data, mesh, seed=0)
    state = engine.init()
    classifier = engine.trainer.classifier(state)
    warm_up, watcher = (
        monitor.Monitor(
            data.train, "training", size, mesh, threat=engine.trainer.threat, batch_size=128
        )
        for size in (128, config.monitor.size)
    )
    warm_up(classifier)
    with scratch.reused():
        times["the monitor"] = harness.seconds(lambda: watcher(classifier))

    with tempfile.TemporaryDirectory() as name:
        folder = files.absolute(name)
        snapshot = checkpoints.Snapshot(state, state.variables, checkpoints.Progress(1))
        with checkpoints.Checkpoints(folder / "checkpoints") as store:
            times["a checkpoint, until training goes on"] = harness.seconds(
                lambda: store.save(snapshot)
            )
        with checkpoints.Checkpoints(folder / "checkpoints") as store:
            times["restoring it"] = harness.seconds(lambda: store.restore(engine.template))
        times["export"] = harness.seconds(lambda: fgsm_jax.export(classifier, folder / "export"))
        times["loading the export"] = harness.seconds(lambda: fgsm_jax.load(folder / "export"))

        for count in (images // 10, images):
            root = pathlib.Path(name, str(count))
            for split, (pixels, labels) in (
                ("train", data.train.part(slice(count))),
                ("test", data.test.part(slice(40))),
            ):
                for row, label in enumerate(labels):
                    (root / split / str(label)).mkdir(parents=True, exist_ok=True)
                    Image.fromarray(np.array(pixels[row])).save(
                        root / split / str(label) / f"{row}.png"
                    )
            from_folders = fgsm_jax.override(config, {"data.name": root, "data.dir": name})
            for turn in ("first", "second"):
                times[f"{count} PNG files, {turn} load"] = harness.seconds(
                    lambda c=from_folders: fgsm_jax.load_data(c)
                )
    return times

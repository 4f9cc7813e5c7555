"""What each release wrote opens and resumes. That release's own code writes it here."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fgsm_jax
from fgsm_jax.main import main
from tests import support
from tests.support import ROOT, TINY_FLAGS

pytestmark = pytest.mark.slow

PLUG_INS = """
from fgsm_jax.studies import Study, cross
import flax.linen as nn
class Model(nn.Module):
    num_classes: int
    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(self.num_classes)(images.reshape(len(images), -1))
def pull(step):
    return 0.1 * step.logits(step.adversarial).mean()
def get_study():
    rows = cross({"Mine": "digits"}, fields={"method.losses": "old_study:pull"})
    return Study("Mine", rows + cross({"Plain": "digits"}), seeds=(0,))
"""


def run_release(commit, commands, directory):
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", commit, "fgsm_jax"], capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the repository's history")
    (directory / "old").mkdir()
    subprocess.run(["tar", "-xC", directory / "old"], input=archive.stdout, check=True)
    script = f"from fgsm_jax.main import main\nassert not any(map(main, {commands}))"
    environment = os.environ | {"PYTHONPATH": f"{directory / 'old'}:{ROOT}"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def write_numbered_directories(root):
    """Writes 12 classes that differ in brightness, and whose string order is not numeric."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 12), ("test", 4)):
        for label, index in np.ndindex(12, count):
            (root / split / str(label)).mkdir(parents=True, exist_ok=True)
            pixels = 20 * label + rng.integers(0, 8, (8, 8), np.uint8)
            Image.fromarray(pixels).save(root / split / str(label) / f"{index}.png")


@pytest.mark.parametrize("commit", ["7b19ad5", "628946f"])
def test_a_run_on_numbered_directories_keeps_its_order(commit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_numbered_directories(tmp_path / "set")
    words = ["--config=digits", *TINY_FLAGS, "--config.data.name=set", "--config.train.epochs=20"]
    words += ["--config.eps=0", "--config.monitor.size=0", "--workdir=run"]
    run_release(commit, [words, ["export", "run", "--out=export"]], tmp_path)
    expected = support.read_json("run/results.json")["clean_accuracy"]
    assert expected > 0.4
    assert fgsm_jax.evaluate_run("run")["clean_accuracy"] == expected
    assert main(words) == 0 and support.read_json("run/results.json")["clean_accuracy"] == expected
    if commit == "628946f":
        fields = {"data.name": "set", "eval.size": 32, "eval.suites": ()}
        assert fgsm_jax.evaluate_run("export", fields)["clean_accuracy"] == expected


def test_runs_records_and_exports_of_format_2(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "old_study", raising=False)
    (tmp_path / "old_study.py").write_text(PLUG_INS)
    flags = [*TINY_FLAGS, "--config.monitor.size=0", "--config.eval.suites=pgd-5-1"]
    commands = [
        ["--config=digits", *flags, "--config.eval.suites=pgd-5-1,race", "--workdir=first"],
        ["export", "first"],
        ["--config=digits", *flags, "--config.model.name=old_study:Model", "--workdir=model"],
        ["--config=digits+muon", *flags, "--config.model.init_from=first/export"],
        ["--config=digits", *flags, "--config.method.mask_ratio=0.5", "--workdir=unused"],
        ["sweep", "old_study.py", *flags],
    ]
    run_release("628946f", commands, tmp_path)
    before = {path: support.read_json(path) for path in tmp_path.rglob("results.json")}
    old_records = set(tmp_path.rglob("report.json"))

    assert main(["report", "old_study.py", *flags]) == 0
    table = capsys.readouterr().out
    assert "1 unverified" in table and "missing" not in table and "earlier version" not in table
    assert main(commands[-1]) == 1 and "--resume" in capsys.readouterr().err
    for words in [[*commands[-1], "--resume"], *commands]:
        assert main(words) == 0, words
    assert "Training " not in capsys.readouterr().err.replace("Training is already", "")
    assert "fgsm_jax 0.2.0" in (tmp_path / "first/export/README.md").read_text()
    (new_record,) = set(tmp_path.rglob("report.json")) - old_records
    assert new_record.parent.name.startswith("race-")
    assert set(tmp_path.rglob("results.json")) == before.keys()
    for path, results in before.items():
        assert support.read_json(path)["robust_accuracy"] == results["robust_accuracy"]


def test_runs_sweeps_and_exports_of_format_1(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "old_study.py").write_text(PLUG_INS)
    np.savez("set.npz", **dict(zip(support.digits_arrays(), support.random_data(128), strict=True)))

    flags = [*TINY_FLAGS, "--config.monitor.size=0", "--config.eval.suites=fgsm"]
    commands = [
        ["--config=digits", *flags, "--workdir=first"],
        ["export", "first"],
        [
            "--config=digits+mask",
            "--config.method.mask_ratio=0.2",
            "--config.method.step_ratio=2",
            *flags,
        ],
        ["--config=digits+weightnorm", *flags],
        ["--config=digits+gradalign", "--config.eps=16/255", *flags],
        ["--config=digits", *flags, "--config.model.init_from=first/export"],
        ["--config=digits", *flags, "--config.model.name=old_study:Model", "--workdir=model"],
        ["--config=digits", *flags, "--config.model.init_from=model"],
        ["--config=fgsm", *flags, "--config.data.name=set.npz", "--workdir=own"],
        ["sweep", "old_study.py", *flags],
    ]
    run_release("7b19ad5", commands, tmp_path)
    records = {path: support.read_json(path) for path in tmp_path.rglob("results.json")}
    assert support.read_json("first/config.json")["format_version"] == 1

    assert main(["evaluate", "own"]) == main(["evaluate", "model"]) == 0
    assert main(["report", "old_study.py", *flags]) == 0
    assert "missing" not in capsys.readouterr().out
    # These defaults have changed, and each refusal names the flags that resume the run.
    for words in commands[2:5]:
        assert main(words) == 2
        words += shlex.split(re.search("Resume it with (.*), or", capsys.readouterr().err)[1])
    # That release hashed the source text of plug-ins, so they cannot be compared.
    for words in (*commands[6:8], commands[-1]):
        assert main(words) != 0 and "--resume" in capsys.readouterr().err
        assert main([*words, "--resume"]) == 0
    for words in commands * 2:
        assert main(words) == 0, words
    log = capsys.readouterr().err
    assert "Training " not in log.replace("Training is already", "")
    assert set(tmp_path.rglob("results.json")) == records.keys()
    for path, before in records.items():
        # A run on the margin now follows FGSM if the logits are flat.
        report = support.read_json(path)["reports"]["fgsm"]
        assert report["accuracy_after"]["fgsm"] == before["robust_accuracy"]["fgsm"]

"""Signals, several hosts and shards, in real processes."""

import csv
import json
import os
import signal
import subprocess
import sys

import chex
import pytest

import fgsm_jax
from fgsm_jax import hosts
from tests import support
from tests.slow import kills
from tests.support import ROOT, TINY_FLAGS, free_port, wait_for

pytestmark = pytest.mark.slow


def test_a_killed_run_ends_as_an_unbroken_one(tmp_path):
    kills.kill_and_compare(tmp_path, 3)


def test_sigterm_saves_and_a_second_process_is_refused(tmp_path):
    words = ["--config=digits", *TINY_FLAGS, "--config.train.epochs=5000", f"--workdir={tmp_path}"]
    with support.start_command(*words) as process:
        wait_for(process, "epoch 3")
        process.send_signal(signal.SIGSTOP)
        status, refusal = support.command(*words)
        process.send_signal(signal.SIGCONT)
        process.terminate()
        output = process.stdout.read()
    assert status == 2 and "Another process" in refusal
    assert process.returncode == 143 and "Traceback" not in output
    step = output.partition("Saved at step ")[2].partition(".")[0]
    assert (tmp_path / "checkpoints" / step).is_dir() and int(step) >= 12


def test_two_hosts_give_what_one_does_also_after_losing_one(tmp_path):
    flags = ["--config=digits+pgi", *TINY_FLAGS, "--config.train.epochs=8", "--config.data.stream"]
    flags += ["--config.eval.suites=pgd-10-2", "--config.train.checkpoint_seconds=0"]
    # A smooth network and a small step keep rounding from being amplified.
    flags += ["--config.model.activation=softplus", "--config.train.learning_rate=0.02"]

    def launch(name):
        environment = os.environ | {"PYTHON": sys.executable, "PORT": str(free_port())}
        command = [ROOT / "launch/local.sh", "2", *flags, f"--workdir={tmp_path / name}"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stderr
        assert "4 devices on 2 hosts" in done.stderr and done.stdout.count("\nclean ") == 1

    launch("two")
    joining = [f"--coordinator=127.0.0.1:{free_port()}", "--num-processes=2"]
    first, second = (
        support.start_command(
            *flags, *joining, f"--process-id={n}", f"--workdir={tmp_path / 'lost'}", devices=2
        )
        for n in (0, 1)
    )
    try:
        wait_for(first, "epoch 4")
        second.kill()
        output, _ = first.communicate(timeout=2 * hosts.LOST_HOST_SECONDS + 30)
    finally:
        first.kill()
        second.kill()
    assert first.returncode != 0 and "Lost contact with another host" in output, output
    subprocess.run(["cp", "-r", tmp_path / "lost", tmp_path / "moved"], check=True)
    launch("lost")
    assert kills.outcome(tmp_path / "lost") == kills.outcome(tmp_path / "two")

    expected = json.loads((tmp_path / "two/results.json").read_text())
    for name, devices in (("one", 4), ("moved", 1)):
        status, output = support.command(*flags, f"--workdir={tmp_path / name}", devices=devices)
        assert status == 0, output
        weights = (fgsm_jax.load(tmp_path / each).variables for each in (name, "two"))
        chex.assert_trees_all_close(*weights, atol=2e-3)
        results = json.loads((tmp_path / name / "results.json").read_text())
        assert results["robust_accuracy"] == expected["robust_accuracy"]


def test_two_shards_and_a_killed_sweep_give_the_same_table(tmp_path):
    flags = [ROOT / "configs/studies/fixed_noise.py", *TINY_FLAGS, "--config.data.name=digits"]
    flags += ["--config.eval.suites=fgsm", "--config.monitor.size=0"]

    def table(root):
        assert support.command("report", *flags, f"--root={root}", f"--out={root}")[0] == 0
        rows = csv.DictReader((root / "table.csv").open())
        return [{name: cell for name, cell in row.items() if "s/epoch" not in name} for row in rows]

    shards = [
        support.start_command("sweep", *flags, f"--root={tmp_path / 'a'}", f"--shard={n}/2")
        for n in (0, 1)
    ]
    for shard in shards:
        assert "3 runs" in shard.communicate(timeout=400)[0] and shard.returncode == 0
    with support.start_command("sweep", *flags, f"--root={tmp_path / 'b'}") as process:
        wait_for(process, "Run 3")
        wait_for(process, "epoch 1")
        process.kill()
    status, output = support.command("sweep", *flags, f"--root={tmp_path / 'b'}")
    assert status == 0 and "of which 4 are not finished" in output
    assert table(tmp_path / "a") == table(tmp_path / "b")
    assert [(row["seeds"][0], row["published pgd-50-10 %"]) for row in table(tmp_path / "a")] == [
        ("3", "45.4"),
        ("3", "45.2"),
    ]


def test_a_sweep_with_a_process_for_each_device(tmp_path):
    (tmp_path / "study.py").write_text(
        "from fgsm_jax.studies import Study, cross\n"
        "def get_study():\n"
        "    return Study('Seeds', cross({'FGSM': 'digits'}), seeds=(0, 1, 2, 3, 4))\n"
    )
    words = "sweep", "study.py", "--per-device", "--shard=0/2", *TINY_FLAGS
    status, output = support.command(*words, cwd=tmp_path, devices=2)
    assert status == 0 and output.count("cpu backend, 1 device\n") == 3, output
    seeds = [
        path.parent.name.split("-")[-2] for path in tmp_path.glob("runs/studies/*/results.json")
    ]
    assert sorted(seeds) == ["seed0", "seed2", "seed4"]

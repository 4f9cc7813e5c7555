"""Signals at awkward moments and a full disk, in real processes."""

import os
import signal
import subprocess
import sys
import time

import pytest

from fgsm_jax import signals
from fgsm_jax.errors import Interrupted
from tests import support
from tests.support import TINY_FLAGS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("delay", [0.0, 0.4, 1.0])
@pytest.mark.parametrize("cue", [None, "fgsm_jax on", "autoattack on"])
def test_a_signal_early_in_an_evaluation_gives_its_status(cue, delay, number, copy, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(copy / "cold"))
    words = "evaluate", copy, "--suite=autoattack", "--config.eval.size=360"
    with support.start_command(*words) as process:
        support.wait_for(process, cue) if cue else time.sleep(0.5)
        time.sleep(delay)
        process.send_signal(number)
        output = process.stdout.read()
    assert process.returncode == 128 + number and "Traceback" not in output, output


def test_a_signal_that_a_finaliser_swallows_is_sent_again():
    class Swallows:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    began = time.monotonic()
    with pytest.raises(Interrupted), signals.raised():
        Swallows()
        time.sleep(60)
    assert time.monotonic() - began < 60


@pytest.mark.parametrize("kilobytes", [40, 400, 900])
def test_a_full_disk_gets_one_message(kilobytes, tmp_path):
    # The small disk is mounted in a namespace of the process's own, and goes with it.
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size={kilobytes}k none {tmp_path}"
    if subprocess.run([*unshare, mount], capture_output=True).returncode:
        pytest.skip("needs to mount a small file system")
    flags = [*TINY_FLAGS, "--config.model.width=64", "--config.train.checkpoint_seconds=0"]
    flags += ["--config.train.epochs=4", f"--workdir={tmp_path}/run"]
    command = f"{mount} && exec {sys.executable} -m fgsm_jax.main --config=digits {' '.join(flags)}"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([*unshare, command], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert done.stderr.count("Error") == 1, done.stderr
    assert "disk is full" in done.stderr or "No space left" in done.stderr

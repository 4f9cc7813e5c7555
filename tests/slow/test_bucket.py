"""A `gs://` workdir, against a mock bucket on loopback."""

import json

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from tests import support
from tests.slow import bucket
from tests.support import TINY_FLAGS

pytestmark = pytest.mark.slow


def test_a_run_in_a_bucket_logs_each_epoch_resumes_and_matches_a_local_one(tmp_path, monkeypatch):
    # Colab has TensorFlow, through which etils would otherwise reach the bucket.
    (tmp_path / "tensorflow.py").write_text("raise AssertionError('TensorFlow was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("EPATH_USE_TF", raising=False)
    flags = ["--config=digits", *TINY_FLAGS, "--config.train.epochs=8", "--config.eval.suites=fgsm"]
    flags += ["--config.train.checkpoint_seconds=0"]
    assert support.command(*flags, f"--workdir={tmp_path / 'local'}")[0] == 0

    with bucket.serve() as (objects, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        with support.start_command(*flags, "--workdir=gs://bucket/run") as process:
            support.wait_for(process, "epoch 4")
            process.kill()
        (events,) = (content for name, (content, _) in objects.items() if "tfevents" in name)
        (tmp_path / "events").write_bytes(events)
        assert (
            max(each.step for each in LegacyEventFileLoader(str(tmp_path / "events")).Load()) >= 3
        )

        status, output = support.command(*flags, "--workdir=gs://bucket/run")
        assert status == 0 and "Resuming" in output and "Traceback" not in output, output
        status, output = support.command("export", "gs://bucket/run")
        assert status == 0 and "run/export/model.safetensors" in objects, output
        assert support.command("evaluate", "gs://bucket/run", "--eps=0.1")[0] == 0
    local = support.read_json(tmp_path / "local/results.json")
    assert json.loads(objects["run/results.json"][0]) == local
    assert len({name.split("/")[2] for name in objects if "/checkpoints/" in name} - {""}) == 2

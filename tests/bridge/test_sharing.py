"""Model cards, and exports on a stand-in for the Hugging Face Hub."""

import contextlib
import hashlib
import http.server
import json
import os
import shlex
import threading

import numpy as np
import pytest
from PIL import Image

import fgsm_jax
from tests import support
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("elsewhere")


def card_of(source, folder="export", **options):
    return (fgsm_jax.export(source, folder, **options) / "README.md").read_text()


def test_a_card_gives_each_evaluation_and_a_command_that_repeats_the_run(trained, copy):
    assert "pgd-5-1" not in card_of(copy)
    later = fgsm_jax.evaluate_run(copy, {"eval.suites": "pgd-5-1", "eps": "4/255", "eval.size": 20})
    card = card_of(copy)
    assert f"| {trained.clean_accuracy:.2%} | fgsm at eps 8/255" in card
    assert f"first 20 test images | {later['clean_accuracy']:.2%} | pgd-5-1 at eps 4/255" in card
    assert f" | {later['robust_accuracy']['pgd-5-1']:.2%} (95% interval" in card
    assert f"{trained.results['training_pflop']:.3g} PFLOP" in card
    assert card_of("export", "again") == card == card_of(trained.classifier)

    command = card[card.index("--config=") : card.index("## Use")].replace("\\\n", "")
    base, *flags = shlex.split(command)
    changes = dict(flag.removeprefix("--config.").split("=") for flag in flags)
    config = fgsm_jax.override(fgsm_jax.compose(base.partition("=")[2]), changes)
    config.eval.suites = ()
    assert fgsm_jax.train(config, "repeat").classifier.digest() == trained.classifier.digest()


def test_a_card_claims_nothing_that_was_measured_on_other_weights(copy):
    other = fgsm_jax.train(tiny({"seed": 1}), "other")
    fgsm_jax.evaluate_run(other.workdir, {"eval.suites": "pgd-5-1"}, out=copy)
    assert list(copy.glob("evaluations/pgd-5-1-*/report.json"))
    assert "fgsm at eps" in card_of(copy) and "pgd-5-1" not in card_of(copy)
    assert "No evaluation came" in card_of(other.classifier, "bare")


@pytest.mark.slow
def test_class_names_stay_text_and_no_path_or_plug_in_is_shared(tmp_path):
    def secret_penalty(step, *, notes="/secret/notes"):
        return 0.0

    names = ["<b>cat|dog", "été [1](x)"]
    pixels = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)
    for number, image in enumerate(pixels):
        folder = tmp_path / "secret" / ("train" if number < 32 else "val") / names[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    changes = {"data.name": tmp_path / "secret", "data.dir": tmp_path, "data.train_size": None}
    changes |= {"method.losses": (secret_penalty, "alp"), "eval.suites": "fgsm", "eval.size": None}
    card = card_of(fgsm_jax.train(tiny(changes, ()), "run").workdir)
    assert "| 0 | \\<b\\>cat\\|dog |\n| 1 | été \\[1\\](x) |" in card
    assert "--config.method.losses=...,alp" in card and "fgsm at eps" in card
    assert fgsm_jax.load("export").origin.class_names == tuple(names)
    assert not any(b"secret" in content for content in support.snapshot("export").values())


def test_an_edited_card_is_kept(copy):
    card = fgsm_jax.export(copy, "export") / "README.md"
    card.write_text(edited := card.read_text() + "Please cite us.")
    fgsm_jax.evaluate_run(copy, {"eval.suites": "pgd-5-1"})
    assert card_of(copy) == edited


@contextlib.contextmanager
def hub_serving(folder, fetched):
    contents = {path.name: path.read_bytes() for path in folder.iterdir()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            if "/tree/" in self.path:
                entries = [
                    {"type": "file", "path": path, "size": len(data), "oid": digest(data)}
                    for path, data in contents.items()
                ]
                body = json.dumps(entries).encode()
            elif self.path.startswith("/api/"):
                siblings = [{"rfilename": path} for path in contents]
                body = json.dumps({"id": "a/b", "sha": "1" * 40, "siblings": siblings}).encode()
            else:
                body = contents[name]
                fetched.add(name)
            self.send_response(200)
            headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": "1" * 40}
            for header, value in headers.items():
                self.send_header(header, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    def digest(data):
        return hashlib.sha1(data).hexdigest()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_export_on_the_hub_is_evaluated_and_its_code_is_left(trained, monkeypatch, tmp_path):
    fetched = set()
    with hub_serving(fgsm_jax.export(trained.workdir, "export"), fetched) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        for name in [name for name in os.environ if name.startswith("HF_HUB_")]:
            monkeypatch.delenv(name)
        words = "evaluate", "hf://a/b", "--suite=fgsm", "--config.eval.size=32", "--out=found"
        status, output = support.command(*words)
    assert status == 0, output
    (found,) = support.read_json("found/evaluation.json")
    assert found["weights_digest"] == trained.results["weights_digest"]
    assert found["robust_accuracy"] == trained.robust_accuracy
    assert fetched == {"model.json", "model.safetensors"}

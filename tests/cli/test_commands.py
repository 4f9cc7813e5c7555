import json
import random
import shutil

import jax
import pytest

import fgsm_jax
from fgsm_jax.config.fields import FIELDS
from fgsm_jax.experiment import run
from fgsm_jax.main import main
from tests import support
from tests.support import TINY_FLAGS

pytestmark = pytest.mark.usefixtures("elsewhere")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--config=wrn+smoth"], "'smooth'"),
        (["--config=digits", "--config.train.epoch=2"], "'train.epochs'"),
        (["--config=digits", "--config.eps=8"], "8/255"),
        (["--config=digits", "--config.data.train_size=100"], "fewer than one batch"),
        (["--config=fgsm", "--config.data.dir=."], "damaged"),
        (["--config=missing.py"], "no file"),
        (["--config=typo.py"], "typo.py, line 4"),
        (["--config=digits", "--config.method.start=nowhere:start"], "nowhere"),
        (
            ["--config=digits", "--config.model.width=4096", "--config.model.blocks=100,100"],
            "limit",
        ),
        (["evalute"], "'evaluate'"),
        (["evaluate", "."], "not a workdir"),
        (["sweep", "typo.py", "--shard=2/2"], "from 0"),
    ],
)
def test_bad_input_gets_one_message_before_any_compilation(
    words, message, tmp_path, capsys, caplog
):
    (tmp_path / "cifar-10-binary.tar.gz").write_text("<html>")
    typo = "import fgsm_jax\ndef get_config():\n  config = fgsm_jax.compose()\n  config.sed = 1\n"
    (tmp_path / "typo.py").write_text(typo)
    with jax.log_compiles():
        assert main(words) == 2
    assert message in capsys.readouterr().err.partition("Error: ")[2]
    assert "Compiling" not in caplog.text
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("field", FIELDS)
def test_any_value_of_a_field_passes_the_checks_or_is_explained(field, monkeypatch, capsys):
    class Accepted(Exception):
        pass

    def stop(*_):
        raise Accepted

    monkeypatch.setattr(run.record, "make", stop)
    values = [
        "0",
        "-1",
        "1",
        "0.5",
        "1e99",
        "nan",
        "None",
        "",
        "true",
        "a,b",
        "(1,",
        "{}",
        "9" * 30,
        ":",
        "é",
    ]
    for value in random.Random(field).sample(values, 6):
        try:
            status = main(
                ["--config=digits+pgi+gradalign", *TINY_FLAGS, f"--config.{field}={value}"]
            )
        except Accepted:
            continue
        assert status == 2 and "Error: " in capsys.readouterr().err


@pytest.mark.parametrize("command", [[], ["evaluate"], ["export"], ["sweep"], ["report"]])
def test_help_shows_presets_and_an_example(command, capsys):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    text = capsys.readouterr().out
    assert "mask_fixed" in text and "example:" in text


def test_a_batch_that_the_devices_cannot_share_is_refused():
    status, output = support.command("--config=digits", "--config.train.batch_size=130", devices=4)
    assert status == 2 and "4 devices" in output


@pytest.mark.slow
def test_a_config_file_with_a_plug_in_beside_it_trains_without_torch(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/ideas.py").write_text("def dim(step):\n    return 0.99 * step.clean\n")
    (tmp_path / "mine/dim.py").write_text(
        "import atexit, sys, fgsm_jax\n"
        "atexit.register(lambda: print('imported', {'torch', 'tensorflow'} & sys.modules.keys()))\n"
        "def get_config():\n"
        "    return fgsm_jax.override(fgsm_jax.compose('digits'), {'method.start': 'ideas:dim'})\n"
    )
    status, output = support.command("--config=mine/dim.py", *TINY_FLAGS)
    assert status == 0 and "imported set()" in output
    (folder,) = (tmp_path / "runs").glob("dim-*")
    assert str(folder) in output
    (tmp_path / "mine/ideas.py").write_text("def dim(step):\n    return 0.5 * step.clean\n")
    status, output = support.command("--config=mine/dim.py", *TINY_FLAGS)
    assert status == 2 and "has changed" in output and "Traceback" not in output


def test_a_run_from_four_devices_exports_on_one(trained, tmp_path):
    assert support.command("export", trained.workdir, "--out=exported", devices=1)[0] == 0
    assert fgsm_jax.load(tmp_path / "exported").digest() == trained.classifier.digest()


@pytest.mark.slow
def test_evaluate_gives_the_same_on_a_workdir_an_export_and_a_checkpoint(trained, tmp_path):
    torch = pytest.importorskip("torch")
    from fgsm_jax.bridge import official

    shutil.copytree(trained.workdir, "run")
    assert main(["export", "run"]) == 0
    torch.save(official.twin(trained.classifier).state_dict(), "model.pt")
    network = trained.classifier.network
    stated = [f"--normalization={network.mean[0]}/{network.std[0]}", "--shortcut=activated"]
    flags = ["--eps=8/255,0.2", "--suite=fgsm", "--config.eval.size=32"]
    for number, model in enumerate(
        [
            ["run"],
            ["run/export"],
            ["model.pt", *stated, "--image-size=8", "--config.data.name=digits"],
        ]
    ):
        assert main(["evaluate", *model, *flags, f"--out={number}"]) == 0
        near, far = json.loads((tmp_path / f"{number}/evaluation.json").read_text())
        assert far["robust_accuracy"]["fgsm"] < near["robust_accuracy"]["fgsm"]
        assert near["robust_accuracy"] == trained.robust_accuracy
        assert (tmp_path / f"{number}/accuracy_against_eps.png").exists()

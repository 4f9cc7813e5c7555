"""A run is its config, its data and what its plug-ins compute."""

import argparse
import functools
import json
import os
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fgsm_jax
from fgsm_jax import InputError, train
from fgsm_jax.config.resolve import resolve
from fgsm_jax.experiment import fingerprints, workdir
from fgsm_jax.main import main
from fgsm_jax.models import Conv
from fgsm_jax.studies import Study, cross, sweeps
from tests import support
from tests.support import TINY_FLAGS, Small, tiny

pytestmark = pytest.mark.usefixtures("elsewhere")

QUICK = {"model.name": Small, "monitor.size": 0, "train.epochs": 1}


def hash_of(plugin, field="method.losses", **others):
    config = resolve(tiny({field: plugin, **others}))
    trainer = fgsm_jax.make_trainer(config, fgsm_jax.load_data(config))
    return fingerprints.hash_plugins(config, trainer)


def penalty(weight):
    return lambda step: weight(step) * step.logits(step.adversarial).mean()


def straight_through(slope):
    rounded = jax.custom_vjp(lambda x: jnp.round(x))
    rounded.defvjp(lambda x: (jnp.round(x), None), lambda _, cotangent: (slope * cotangent,))
    return lambda step: rounded(step.logits(step.clean)).mean()


def on_the_host(factor):
    def weight(step):
        return jax.pure_callback(lambda x: factor * x, jnp.zeros(()), step.clean.mean())

    return penalty(weight)


def in_a_loop(factor):
    return penalty(lambda step: jax.lax.fori_loop(0, 3, lambda _, x: x * factor, 1.0))


def from_a_table(value):
    table = np.ones(5000, np.float32)
    table[2500] = value
    return penalty(lambda step: jnp.asarray(table)[step.indices].mean())


VARIANTS = {
    "namespace": lambda v: penalty(lambda _, options=argparse.Namespace(v=v): options.v),  # noqa: B008
    "schedule": lambda v: penalty(
        lambda step: optax.linear_schedule(0, 1, 10 * v)(step.clock.step)
    ),
    "set": lambda v: penalty(lambda _: float(2 in {v, 7})),
    "operation": lambda v: penalty(lambda s: (jnp.maximum, jnp.minimum)[v - 1](s.clean, 0.5).sum()),
    "mode": lambda v: lambda step: step.logits(step.clean, train=v == 1).mean(),
    "images": lambda v: lambda step: step.logits((step.start, step.adversarial)[v - 1]).mean(),
    "derivative": straight_through,
    "loop": in_a_loop,
    "table": from_a_table,
}


@pytest.mark.parametrize("make", VARIANTS.values(), ids=VARIANTS)
def test_whatever_a_plug_in_reads_is_in_its_hash(make):
    assert hash_of(make(1)) == hash_of(make(1)) != hash_of(make(2))


def test_a_plug_in_that_calls_the_host_has_no_hash():
    assert hash_of(on_the_host(1)) == {"step": None}


def test_a_plug_in_is_traced_with_the_real_shapes_and_labels():
    def of_kernels(gamma):
        def perturb(step):
            assert step.weights["conv1"]["kernel"].shape == (3, 3, 1, 8)
            return jax.tree.map(lambda w: w * (gamma if w.ndim > 1 else 0), step.weight_gradient())

        return hash_of(perturb, "method.weights")

    def of_mixed(weight):
        def loss(step):
            by_channel = step.first_layer_change(step.clean).mean((0, 1, 2)) @ jnp.ones(8)
            return by_channel * (0 if step.soft_labels is None else weight)

        return hash_of(loss, **{"data.augment": "cutmix"})

    assert of_kernels(0.01) != of_kernels(0.5) and of_mixed(1) != of_mixed(9)
    with pytest.raises(InputError, match="adversarial"):
        hash_of(lambda step: step.adversarial, "method.attack")


def test_a_config_json_never_repeats_another_run(tmp_path):
    np.savez("set.npz", **support.digits_arrays())
    train(tiny(QUICK | {"data.name": "set.npz"}, ["digits", "gradalign"]), "named")
    train(tiny(QUICK | {"model.name": functools.partial(Small)}), "partial")
    os.chdir("named")
    config = resolve(fgsm_jax.override(fgsm_jax.load_config("config.json"), {"eps": "16/255"}))
    assert (config.data.name, config.method.gradalign_weight) == (str(tmp_path / "set.npz"), 0.5)
    with pytest.raises(InputError, match=r"name of model\.name"):
        fgsm_jax.load_config("../partial/config.json")


def test_one_function_is_hashed_afresh_when_its_surroundings_change(monkeypatch):
    def start(step):
        import tests.support as imported_inside

        return step.clean * float(os.environ["DIM"]) * imported_inside.EPS

    hashes = set()
    for dim, eps in [("1", 1.0), ("0.5", 1.0), ("0.5", 2.0), ("1", 1.0)]:
        monkeypatch.setenv("DIM", dim)
        monkeypatch.setattr(support, "EPS", eps)
        hashes.add(hash_of(start, "method.start")["step"])
    assert len(hashes) == 3


def test_side_effects_names_and_devices_are_not_in_the_hash(monkeypatch):
    calls = []

    def chatty(step):
        calls.append(len(calls))
        jax.debug.print("{}", step.clean.max())
        return 0.1 * step.logits(step.adversarial).mean()

    assert hash_of(chatty) == hash_of(chatty) == hash_of(penalty(lambda _: 0.1))
    on_cpu = hash_of(Small, "model.name")
    monkeypatch.setenv(fgsm_jax.devices.REHEARSAL, "1")
    assert hash_of(Small, "model.name") == on_cpu


def test_a_model_is_known_by_its_initialiser_and_both_modes():
    def model(scale=1.0, rate=0.1):
        class Mine(nn.Module):
            num_classes: int

            @nn.compact
            def __call__(self, images, train):
                x = nn.Dropout(rate, deterministic=not train)(Conv(2)(images).mean((1, 2)))
                return nn.Dense(self.num_classes, kernel_init=nn.initializers.normal(scale))(x)

        return hash_of(Mine, "model.name")["model.name"]

    assert len({model(), model(), model(scale=2.0), model(rate=0.2)}) == 3


def test_under_other_libraries_only_an_equal_trace_resumes_by_itself(monkeypatch):
    first = train(tiny(QUICK), "run")
    monkeypatch.setattr(fingerprints, "get_tracer", lambda: "another JAX")
    assert train(tiny(QUICK), "run").results == first.results
    with pytest.raises(InputError, match=r"model\.name computes has changed"):
        train(tiny(QUICK | {"model.name": lambda classes: Wider(classes)}), "run", resume=True)

    monkeypatch.setattr(fingerprints, "get_tracer", lambda: "a third JAX")
    monkeypatch.setattr(fingerprints, "of_model", lambda network: "another trace")
    with pytest.raises(InputError, match="--resume"):
        train(tiny(QUICK), "run")
    assert train(tiny(QUICK), "run", resume=True).history == train(tiny(QUICK), "run").history


class Wider(Small):
    def setup(self):
        self.conv = Conv(5, stride=2)


@pytest.mark.parametrize("field", ["method.start", "method.losses", "model.name", "data.name"])
def test_a_plug_in_that_raises_is_named_with_its_line(field, tmp_path):
    def faulty(*_):
        return {}["weight"]

    with pytest.raises(InputError, match=r"test_identity\.py, line \d+: KeyError: 'weight'"):
        train(tiny({field: faulty}), "run")
    assert not (tmp_path / "run").exists()


def test_digits_are_not_flipped_however_they_are_given(capsys):
    np.savez("digits.npz", **support.digits_arrays())
    for number, name in enumerate(("digits", "digits.npz")):
        run = train(tiny(QUICK | {"data.name": name}, presets=()), str(number))
        assert "without augmentation" in capsys.readouterr().err
        assert run.classifier.digest() == train(tiny(QUICK), "preset").classifier.digest()
        capsys.readouterr()


def test_photographs_are_flipped(real_data):
    arrays = dict(np.load(real_data / "cifar100-subset.npz"))
    cifar10 = fgsm_jax.load_data(tiny({"data.dir": real_data, "data.train_size": None}, ()))
    for data in (arrays, (cifar10.train, cifar10.test)):
        assert fgsm_jax.load_data(tiny(presets=()), data).suited["augment"]


def test_a_run_with_another_setting_is_told_the_flag_that_resumes_it(capsys):
    words = ["--config=fgsm", "--config.data.name=digits", *TINY_FLAGS, "--config.monitor.size=0"]
    assert main([*words, "--config.data.augment=true"]) == 0
    assert "with random crop and flip" in capsys.readouterr().err
    assert main(words) == 2
    assert "Resume it with --config.data.augment=True" in capsys.readouterr().err


def test_the_config_json_of_a_run_is_a_config(trained, capsys):
    shutil.copytree(trained.workdir, "runs/mine")
    assert main(["--config=runs/mine/config.json"]) == 0
    assert "already finished" in capsys.readouterr().err
    assert main(["--config=runs/mine/results.json"]) == 2
    assert json.dumps(fgsm_jax.load_config("runs/mine/config.json").model.blocks) == "[1]"


def test_the_log_says_only_what_is_so(capsys):
    def long_step(step):
        return (step.clean + 16 / 255 * jnp.sign(step.input_gradient(step.clean))).clip(0, 1)

    train(tiny(QUICK | {"method.attack": long_step, "monitor.size": 32}, ["digits", "fast"]), "a")
    log = capsys.readouterr().err
    assert "steps of" not in log and "long_step attack" in log and "on 32 training images" in log
    train(tiny(QUICK | {"data.validation_size": 20, "monitor.size": 32}, ["digits", "fast"]), "b")
    log = capsys.readouterr().err
    assert "in steps of 10/255" in log and "on 20 validation images" in log


def test_a_changed_default_concerns_only_the_runs_that_use_it():
    old = QUICK | {"method.train_on_masked": False}
    first = train(tiny(old), "fgsm")
    assert train(tiny(QUICK), "fgsm").history == first.history
    study = Study("", cross({"FGSM": tiny(QUICK)}), seeds=(0,))
    (job,) = sweeps.plan(study, fgsm_jax.files.absolute("."))
    assert job.workdir.name == "fgsm" and job.is_done

    train(tiny(old, ["digits", "mask"]), "mask")
    with pytest.raises(InputError, match=r"Resume it with --config\.method\.train_on_masked=False"):
        train(tiny(QUICK, ["digits", "mask"]), "mask")


def test_an_old_run_with_another_activation_is_not_taken_for_this_one():
    old = shutil.copytree(support.ROOT / "tests/formats/1/workdir", "runs/mine-old")
    config = fgsm_jax.load_config(f"{old}/config.json")
    stored = support.read_json(f"{old}/config.json")
    stored["config"]["model"]["activation"] = "elu"
    fgsm_jax.files.write_json(fgsm_jax.files.absolute(old) / "config.json", stored)
    config.model.activation = None
    assert workdir.default("mine", config, fgsm_jax.compose()).name != "mine-old"

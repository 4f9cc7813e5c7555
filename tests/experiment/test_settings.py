"""Every setting is used or refused, and a card's command describes its run."""

import shlex

import flax.linen as nn
import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import InputError, train
from fgsm_jax.cli import flags
from fgsm_jax.config import identity, presets
from fgsm_jax.config.fields import FIELDS
from fgsm_jax.config.resolve import resolve
from fgsm_jax.experiment import card_facts, wiring
from fgsm_jax.main import main
from tests.support import TINY_FLAGS, tiny

pytestmark = pytest.mark.usefixtures("elsewhere")

VALUES = {
    "norm": ["l2"],
    "eps": ["8/255", "0.0123456789", "1/3"],
    "seed": [7],
    "data.augment": [True, False, "cutout", "crop_flip,cutmix"],
    "data.interleave": [True, False],
    "data.image_size": [16],
    "model.width": [8, 32],
    "model.activation": ["relu", "gelu", "softplus"],
    "model.unstrided_stage": [None],
    "method.step_size": ["1/255", "0.001234567891"],
    "method.losses": ["", "weightnorm", "gradalign,aaer"],
    "train.milestones": ["", "1/3", "0.25,0.5"],
    "train.clip_norm": [1e-5],
}


@pytest.mark.parametrize("seed", range(60))
def test_a_cards_command_rebuilds_its_config(seed):
    rng = np.random.default_rng(seed)
    names = rng.choice(list(VALUES), rng.integers(1, 7), replace=False)
    changes = {"eps": 8 / 255} | {
        name: VALUES[name][rng.integers(len(VALUES[name]))] for name in names
    }
    preset = "cvt" if seed < 8 else rng.choice([name for name in presets.PRESETS if name != "l2"])
    if preset in ("liet", "pgi", "mask", "mask_fixed", "elle", "elle_adaptive", "aaer", "nuat"):
        changes.pop("norm", None)
    suited = {"augment": bool(seed % 2), "interleave": bool(seed % 3)}

    def settle(config):
        return identity.as_json(wiring.settled(config, suited))

    expected = settle(fgsm_jax.override(fgsm_jax.compose(preset), changes))
    run = {"config": presets.from_flat(expected).to_dict(), "data": {"suited": suited}}
    parsed = flags.parse(shlex.split(" ".join(["--config=fgsm", *card_facts._flags(run, {})])))
    rebuilt = fgsm_jax.override(fgsm_jax.load_config(parsed.config), parsed.overrides)
    assert identity.of(settle(rebuilt)) == identity.of(expected)


HONOURED_BY_EVALUATE = {
    *("norm", "eps", "data.name", "data.dir", "data.image_size"),
    *("data.crop_fraction", "data.interpolation"),
    *(f"eval.{name}" for name in ("suites", "size", "split", "seed", "batch_size", "save_images")),
    "eval.allow_masked_gradients",
}


@pytest.mark.parametrize("kind", ["workdir", "export", "code"])
def test_evaluate_refuses_every_field_that_it_cannot_honour(kind, trained):
    model = {
        "workdir": lambda: trained.workdir,
        "export": lambda: fgsm_jax.export(trained.workdir, "export"),
        "code": lambda: "jax.numpy:sin",
    }[kind]()
    names = sorted(FIELDS.keys() - HONOURED_BY_EVALUATE - {"eval.checkpoint" * (kind == "workdir")})
    # Opening a model takes a while, so the data and eval fields go with a sample of the others.
    sample = {
        *np.random.default_rng(0).choice(names, 4),
        *(n for n in names if n[:4] in "dataeval"),
    }
    for name in sample:
        with pytest.raises(InputError, match=name):
            fgsm_jax.evaluate_run(model, {name: FIELDS[name].default})


@pytest.mark.parametrize(
    "flag",
    [
        "method.mask_ratio=0.5",
        "method.steps=3",
        "method.smoothing_form=others",
        "train.muon_rate=0.1",
        "train.peak=0.1",
        "data.extra_share=0.5",
        "model.softplus_alpha=5",
    ],
)
def test_train_refuses_a_flag_without_effect(flag, capsys):
    assert main(["--config=digits", *TINY_FLAGS, f"--config.{flag}"]) == 2
    assert f"{flag.partition('=')[0]}=" in (error := capsys.readouterr().err)
    assert "would have no effect" in error


def test_other_settings_without_effect_are_refused(trained, capsys):
    with pytest.raises(InputError, match=r"method\.mask_ratio=0\.5 would have no effect"):
        train(tiny({"method.mask_ratio": 0.5}), "run")
    with pytest.raises(InputError, match=r"model\.activation=silu would have no effect"):
        train(tiny({"model.init_from": trained.workdir, "model.activation": "silu"}), "run")
    with pytest.raises(InputError, match="applies to a workdir"):
        fgsm_jax.load(fgsm_jax.export(trained.workdir, "export"), checkpoint="best")
    assert (
        main(["--config=digits", "--config.model.init_from=export", "--config.model.width=64"]) == 2
    )
    assert "model.width=64 would have no effect" in capsys.readouterr().err
    for words in (["--image-size=8"], ["--suite=fgsm", "--config.eval.suites=race"]):
        assert main(["evaluate", "export", *words]) == 2
        assert words[0].partition("=")[0] in capsys.readouterr().err


def test_a_replaced_part_takes_its_options_with_it():
    config = fgsm_jax.override(fgsm_jax.compose("muon"), {"train.muon_rate": 0.5})
    replaced = fgsm_jax.override(config, {"train.optimizer": "sgd"})
    assert resolve(replaced).train.muon_rate == FIELDS["train.muon_rate"].default


def test_derived_defaults_follow_the_fine_tuned_network(trained):
    fields = {"model.init_from": trained.workdir, "model.width": 64, "monitor.size": 0}
    run = train(tiny(fields | {"train.epochs": 1}, ["digits", "weightnorm"]), "run")
    assert run.config.method.weightnorm_weight == 9 * 8 / 64


class Unnormalized(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, train):
        features = nn.relu(nn.Conv(8, (3, 3))(images))
        return nn.Dense(self.num_classes)(features.reshape(len(images), -1))


def test_muon_fine_tuning_keeps_the_function_at_a_tiny_rate_and_the_norms_at_any():
    fields = {"monitor.size": 0, "train.epochs": 1}
    parent = train(tiny(fields | {"model.name": Unnormalized}), "parent").classifier
    before = parent.variables["params"]["Conv_0"]["kernel"]
    for rate, is_moved in ((1e-9, False), (0.05, True)):
        rates = {"train.learning_rate": 1e-9, "train.muon_rate": rate, "model.init_from": "parent"}
        tuned = train(tiny(fields | rates, ["digits", "muon"]), f"tuned{rate}").classifier
        after = tuned.variables["params"]["Conv_0"]["kernel"]
        assert np.allclose(after, before, atol=1e-5) != is_moved
        assert np.linalg.norm(after) == pytest.approx(np.linalg.norm(before), rel=1e-4)

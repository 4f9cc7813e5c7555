import random

import pytest

import fgsm_jax
from fgsm_jax import InputError, compose, override, threat
from fgsm_jax.config import identity
from fgsm_jax.config.presets import PRESETS
from fgsm_jax.config.resolve import resolve, step_size
from tests.support import ROOT


@pytest.mark.parametrize("given", ["8/255", " 8 / 255 ", "8./255", 8 / 255])
def test_eps_reads_as_a_fraction(given):
    config = compose()
    config.eps = given
    assert resolve(config).eps == pytest.approx(0.0313725, abs=1e-7)


@pytest.mark.parametrize(("field", "value"), [("eps", 8), ("eps", "8"), ("method.step_size", 2)])
def test_a_radius_in_levels_is_refused_with_a_hint(field, value):
    with pytest.raises(InputError, match=f"{value}/255"):
        override(compose(), {field: value})


@pytest.mark.parametrize("value", ["nan", -0.1, "1/0", None, True, "8/255/2"])
def test_other_radii_are_refused(value):
    with pytest.raises(InputError, match="eps"):
        threat.parse_radius(value)


def test_the_step_follows_eps_unless_it_is_given():
    config = override(compose("fast"), {"eps": "12/255"})
    assert step_size(resolve(config)) == pytest.approx(15 / 255)
    config.method.step_size = "13/255"
    assert step_size(resolve(config)) == pytest.approx(13 / 255)


@pytest.mark.parametrize(
    ("presets", "field", "expected"),
    [
        (["mask"], "mask_ratio", 0.3),
        (["mask_fixed"], "mask_ratio", 0.5),
        (["mask", "wrn"], "mask_ratio", 0.7),
        (["gradalign"], "gradalign_weight", 0.2),
        (["aaer", "fast"], "aaer_weights", (1, 2.5, 1.5)),
        (["aaer", "nfgsm"], "aaer_weights", (1, 1.5, 0.15)),
    ],
)
def test_defaults_follow_the_other_fields(presets, field, expected):
    assert resolve(compose(*presets)).method[field] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("width", "eps", "gradalign", "weightnorm"),
    [
        (64, "2/255", 0.036, 9),
        (64, "8/255", 0.2, 9),
        (160, "8/255", 0.2, 9),
        (64, "16/255", 2, 4.5),
        (64, 0.3, 2, 0.941),
        (16, "10/255", 0.356, 1.8),
        (8, "16/255", 0.5, 0.5625),
    ],
)
def test_penalties_are_as_published_until_they_would_stop_learning(
    width, eps, gradalign, weightnorm
):
    config = compose("gradalign", "weightnorm")
    config.eps, config.model.width = eps, width
    method = resolve(config).method
    found = method.gradalign_weight, method.weightnorm_weight
    assert found == pytest.approx((gradalign, weightnorm), abs=5e-4)


def test_presets_commute_or_are_refused_in_every_order():
    def outcome(names):
        try:
            return compose(*names).to_dict()
        except InputError:
            return "refused"

    rng, outcomes = random.Random(0), []
    for _ in range(200):
        names = rng.sample(list(PRESETS), rng.randint(2, 4))
        outcomes.append(outcome(names))
        assert outcome(rng.sample(names, len(names))) == outcomes[-1]
    assert 0 < outcomes.count("refused") < 200


def test_faulty_names_are_explained():
    with pytest.raises(InputError, match="Did you mean 'smooth'"):
        compose("smoth")
    with pytest.raises(InputError, match=r"Did you mean 'train\.epochs'"):
        override(compose(), {"train.epoch": 2})
    with pytest.raises(InputError, match="mask and mask_fixed contradict"):
        compose("mask", "mask_fixed")


def test_only_fields_that_change_weights_change_the_folder():
    def suffix(changes):
        return identity.suffix(resolve(override(compose(), changes)), resolve(compose()))

    assert suffix({"eval.size": 5, "data.dir": "x", "eps": "8/255"}) == ""
    # Where 0.1.0 kept such a run, and so where the same command must find it.
    assert suffix({"data.augment": False}) == "-augment=False-5441a8b6"
    assert suffix({"eps": "16/255"}).startswith("-eps=16_255-")


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.py")), ids=lambda path: path.stem)
def test_a_config_file_holds_the_presets_in_its_name(path):
    config = resolve(fgsm_jax.load_config(path))
    names = path.stem.replace("_fixed", "-fixed").replace("_adaptive", "-adaptive").split("_")
    values = identity.as_json(config)
    for name in (name.replace("-", "_") for name in names):
        for field, value in PRESETS.get(name, {}).items():
            assert values[field] == (list(value) if isinstance(value, tuple) else value)
    suite = "race" if path.stem.startswith("speedrun") else "autoattack"
    assert suite in config.eval.suites or path.stem == "quickstart"

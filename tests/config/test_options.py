"""A part's keyword arguments are config fields, flags, help, identity and sweepable values."""

import copy
import csv
import functools
import math
import pathlib
import sys
from typing import Literal

import pytest

import fgsm_jax
from fgsm_jax import InputError, Stateful, compose, override
from fgsm_jax.config.resolve import resolve
from fgsm_jax.experiment import binding
from fgsm_jax.main import main
from fgsm_jax.studies import cross
from tests import support
from tests.support import TINY_FLAGS, read_json

MINE = '''
import jax.numpy as jnp


def zerograd(step, *, quantile: float = 0.35):
    """FGSM that ignores the smallest gradients.

    Args:
        quantile: The share of each image's pixels
            that is left alone.
    """
    gradient = step.input_gradient(step.start)
    least = jnp.quantile(jnp.abs(gradient), quantile, axis=(1, 2, 3), keepdims=True)
    kept = jnp.abs(gradient) >= least
    step.log("kept", kept.mean())
    return step.threat.ascend(step.clean, gradient * kept, step.eps, around=step.clean)
'''
STUDY = """
import fgsm_jax
from fgsm_jax.studies import Study, cross

def get_study():
    mine = fgsm_jax.override(fgsm_jax.compose("digits"), {"method.attack": "mine:zerograd"})
    field = "method.zerograd_quantile"
    rows = cross({"ZeroGrad": mine, "fast": "digits+fast"}, {field: (0.25, 0.5)})
    return Study("ZeroGrad", rows, seeds=(0, 1), curve="kept", against=field)
"""
FLAGS = [*TINY_FLAGS, "--config.monitor.size=0", "--config.train.epochs=1"]


@pytest.fixture
def mine(elsewhere, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)


def test_an_option_is_a_flag_with_help_and_part_of_the_run(mine, capsys):
    words = ["--config=digits", "--config.method.zerograd_quantile=0.5", *FLAGS]
    assert main(words) == 2
    words += ["--config.method.attack=mine:zerograd"]
    with pytest.raises(SystemExit):
        main([*words, "--help"])
    shown = (
        "method.zerograd_quantile=0.35\n      The share of each image's pixels that is left alone."
    )
    assert shown in capsys.readouterr().out

    assert main([*words, "--workdir=run"]) == 0
    assert read_json("run/config.json")["config"]["method"]["zerograd_quantile"] == 0.5
    assert read_json("run/metrics.jsonl")["kept"] == pytest.approx(0.5, abs=0.02)
    assert main(["--config=run/config.json", "--workdir=run"]) == main(["evaluate", "run"]) == 0
    assert main([*words, "--workdir=run", "--config.method.zerograd_quantile=0.1"]) == 2
    assert "zerograd_quantile is 0.5 there and 0.1 here" in capsys.readouterr().err
    assert main([*words, "--config.method.zerograd_quantile=high"]) == 2


@pytest.mark.slow
def test_an_option_is_swept_beside_a_baseline(mine):
    pathlib.Path("study.py").write_text(STUDY)
    assert main(["sweep", "study.py", *FLAGS]) == main(["report", "study.py", *FLAGS]) == 0
    rows = csv.DictReader(pathlib.Path("runs/reports/study/table.csv").read_text().splitlines())
    labels = ["ZeroGrad, zerograd_quantile 0.25", "ZeroGrad, zerograd_quantile 0.5", "fast"]
    assert [(row["run"], row["seeds"][0]) for row in rows] == [(label, "2") for label in labels]
    kept = [read_json(path).get("kept", 0) for path in pathlib.Path("runs").rglob("metrics.jsonl")]
    assert sorted(kept) == pytest.approx([0, 0, 0.5, 0.5, 0.75, 0.75], abs=0.02)
    assert pathlib.Path("runs/reports/study/sweep.pdf").exists()


def typed(
    step,
    *,
    count: int = 2,
    weight=1,
    on: bool = False,
    form: Literal["a", "b"] = "a",
    limit: float | None = None,
    pair: tuple[float, float] = (0.0, 1.0),
    helper=print,
    step_size,
):
    return locals()


def values_seen(config):
    return binding.single(resolve(config), "method.attack")(None)


def test_annotations_and_defaults_give_the_kinds():
    texts = {
        "count": "3",
        "weight": "0.5",
        "on": "true",
        "form": "b",
        "limit": "1/4",
        "pair": "2,3",
    }
    flags = {f"method.typed_{name}": text for name, text in texts.items()}
    seen = values_seen(override(compose("fast"), flags | {"method.attack": typed}))
    assert [seen[name] for name in texts] == [3, 0.5, True, "b", 0.25, (2.0, 3.0)]
    assert seen["helper"] is print and seen["step_size"] == pytest.approx(10 / 255)
    for name, text in {"count": "2.5", "form": "c", "pair": "1", "helper": "x"}.items():
        with pytest.raises(InputError, match=f"typed_{name}"):
            override(compose(), {"method.attack": typed, f"method.typed_{name}": text})


def test_an_option_is_an_attribute_once_its_part_is_set():
    config = compose()
    with pytest.raises(AttributeError):
        config.method.typed_count = 5
    config.method.attack = typed
    config = copy.deepcopy(config)
    config.method.typed_count = 5
    assert values_seen(config)["count"] == 5
    assert "typed_count" not in override(config, {"method.attack": "pgd"}).method


def test_partials_stateful_parts_and_borrowed_names():
    def remembering(step, state, *, decay: float = 0.5):
        return decay, state

    def gradnorm(step, *, weight: float = 0.01):
        return weight

    losses = (Stateful(print, remembering), gradnorm)
    config = override(compose(), {"method.losses": losses, "method.remembering_decay": 0.9})
    config.method.attack = functools.partial(typed, count=7)
    method = binding.method(resolve(config))
    assert method.attack(None)["count"] == 7 and "typed_count" not in resolve(config).method
    assert method.losses["plug-in 1"].apply(None, 0)[0] == 0.9
    assert method.losses["plug-in 2"](None) == 0.01
    with pytest.raises(InputError, match="another name"):
        resolve(override(config, {"method.gradnorm_weight": 2}))
    with pytest.raises(InputError, match=r"gain of .* needs a default"):
        resolve(override(compose(), {"method.start": lambda step, *, gain: gain}))


@pytest.mark.parametrize("preset", ["nuat", "pgi", "liet"])
def test_a_part_with_no_meaning_under_l2_says_so(preset):
    with pytest.raises(InputError, match="no meaning with norm=l2"):
        resolve(compose(preset, "l2"))


def test_every_released_field_is_still_there():
    released = read_json(support.ROOT / "tests/formats/1/workdir/config.json")["config"]
    now = fgsm_jax.config.presets.to_flat(compose())
    assert fgsm_jax.config.presets.to_flat(released).keys() <= now.keys()


def test_functions_keep_their_own_defaults_as_written():
    def make(given):
        def penalty(
            step, *, weight=given, cap: float = math.inf, plan: tuple[int, float] = (3, 0.5)
        ):
            return weight, cap, plan

        return penalty

    config = override(compose(), {"method.losses": [make(1.0), make((0.5, 3))]})
    losses = list(binding.method(resolve(resolve(config))).losses.values())[1:]
    assert (
        repr([loss(None) for loss in losses]) == "[(1.0, inf, (3, 0.5)), ((0.5, 3), inf, (3, 0.5))]"
    )


def test_a_plug_in_and_its_option_are_swept_together():
    rows = cross({"A": "fgsm"}, {"method.attack": ("fgsm", typed), "method.typed_count": (1, 2)})
    labels = ["attack fgsm", "attack typed, typed_count 1", "attack typed, typed_count 2"]
    assert [row.label for row in rows] == [f"A, {label}" for label in labels]

"""A search at full scale: later methods crossed with the paper's tricks.

Candidates are judged by `race` on held-out training images, never on the test set.
"""

import fgsm_jax
from fgsm_jax.studies import Row, Study, cross

METHODS = {"N-FGSM": "nfgsm", "NuAT": "nuat", "FGSM-PGI": "pgi", "LIET": "liet"}
SETTING = {
    "model.name": "resnet",
    "train.epochs": 100,
    "data.validation_size": 1000,
    "eval.split": "validation",
    "eval.suites": "race",
}


def candidates(label: str) -> list[Row]:
    """A method alone, then with averaging and label smoothing (EMA, LS) and one more change."""

    def variant(presets: str, changes: dict[str, object]) -> object:
        return fgsm_jax.override(fgsm_jax.load_config(f"{METHODS[label]}+{presets}"), changes)

    smoothing = {"method.label_smoothing": 0.4}
    variants = {
        "": variant("short", {}),
        " + EMA, LS": variant("short+ema", smoothing),
        " + EMA, LS, SiLU": variant("short+ema", smoothing | {"model.activation": "silu"}),
        " + EMA, LS, Str2, Smooth": variant("short+ema+str2+smooth", smoothing),
        " + EMA, LS, WeightNorm": variant("short+ema+weightnorm", smoothing),
        " + EMA, LS, one cycle": variant("one_cycle+ema", smoothing),
    }
    return cross({label + name: config for name, config in variants.items()}, fields=SETTING)


def get_study() -> Study:
    rows = [row for label in METHODS for row in candidates(label)]
    return Study("The best single-step recipe", rows, seeds=(0,))

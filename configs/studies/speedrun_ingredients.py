"""From the paper's Str2 + Smooth to the speedrun's recipe, one ingredient at a time.

Each row keeps the changes above it, and the width holds the compute near 0.3 PFLOP.
"""

from fgsm_jax.studies import Study, cross

SETTING = {
    "data.validation_size": 2000,
    "model.width": 27,
    "train.epochs": 8,
    "monitor.size": 0,
    "eval.split": "validation",
    "eval.suites": "race",
}
MUON = {"train.muon_rate": 0.04, "train.learning_rate": 0.4, "train.weight_decay": 1.25e-4}


def get_study() -> Study:
    ingredients = {
        "Muon": MUON,
        "Three wider stages": {
            "model.width": 56,
            "model.blocks": (2, 2, 2),
            "model.unstrided_stage": None,
        },
        "SiLU": {"model.activation": "silu"},
        "Flat head": {"model.head": "flat"},
        "Label smoothing": {"method.label_smoothing": 0.3},
        "Weight averaging": {"train.average_window": 0.05},
        "Long step": {"method.step_ratio": 1.15, "method.project": False},
    }
    rows, fields = cross({"Str2 + Smooth with SGD": "str2+smooth+short"}, fields=SETTING), SETTING
    for label, change in ingredients.items():
        fields = fields | change
        rows += cross({f"+ {label}": "str2+smooth+muon"}, fields=fields)
    return Study("The speedrun's ingredients at 0.3 PFLOP", rows, seeds=(0, 1))

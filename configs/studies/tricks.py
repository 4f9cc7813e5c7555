"""The paper's tricks in a setting that CPU cores can finish: ten minutes of one core for FGSM.

It is the cheapest setting we found in which plain FGSM, with crop and flip, passes 25% under PGD
and then collapses in three seeds of three. At the paper's eps of 8/255 it does so only sometimes.
"""

from fgsm_jax.studies import Study, cross

SETTING = {
    "eps": "10/255",
    "data.train_size": 20_000,
    "data.validation_size": 1000,
    "model.width": 16,
    "model.blocks": (1, 1, 1, 1),
    "train.batch_size": 32,
    "train.learning_rate": 0.05,
    "train.epochs": 16,
    "eval.size": 1000,
    "eval.suites": ("pgd-50-10", "race"),
}


def get_study() -> Study:
    def rows(methods: dict[str, str], changes: dict[str, object], *seeds: int) -> list:
        return cross(methods, fields=SETTING | changes, seeds=seeds)

    masks = {"Mask": "mask", "Mask-Fixed": "mask_fixed"}
    black = {f"{label}, black": preset for label, preset in masks.items()}
    unmasked = {f"{label}, unmasked image": preset for label, preset in black.items()}
    others = {
        "Str2": "str2",
        "Smooth": "smooth",
        "Str2 + Smooth": "str2+smooth",
        "GradAlign": "gradalign",
        "GradNorm": "gradnorm",
        "WeightNorm": "weightnorm",
    }
    return Study(
        "The paper's tricks at eps 10/255",
        [
            *rows({"FGSM": "fgsm"}, {}, 0, 1, 2),
            *rows({"PGD-10": "pgd10"}, {}, 0),
            *rows({"F+FGSM": "fast"}, {}),
            *rows(masks, {}),
            *rows(others, {}),
            *rows({"Mask, unmasked image": "mask"}, {"method.train_on_masked": False}, 0),
            *rows(black, {"method.mask_fill": "black"}),
            *rows(unmasked, {"method.mask_fill": "black", "method.train_on_masked": False}),
        ],
        seeds=(0, 1),
    )

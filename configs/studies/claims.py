"""The paper's smaller claims in the setting of tricks.py, with one seed."""

from tricks import SETTING

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    def rows(label: str, preset: str, field: str, *values: object) -> list:
        return cross({label: preset}, {field: values}, fields=SETTING)

    return Study(
        "The paper's smaller claims at eps 10/255",
        [
            *rows("Mask", "mask", "method.mask_ratio", 0.1, 0.2, 0.3, 0.5),
            *rows("Mask-Fixed", "mask_fixed", "method.mask_ratio", 0.3, 0.4, 0.5),
            *cross({"Fixed noise": "fast_fixed"}, fields=SETTING),
            *rows("FGSM", "fgsm", "model.first_stride", 1, 2, 3),
            *rows("FGSM", "fgsm", "model.activation", "softplus", "silu", "elu", "gelu"),
            # These pull on each weight as 3, 6, 9 and 12 do at the paper's width and eps.
            *rows("WeightNorm", "weightnorm", "method.weightnorm_weight", 0.6, 1.2, 1.8, 2.4),
        ],
        seeds=(0,),
    )

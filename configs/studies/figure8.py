"""Figure 8: eps from 2/255 to 16/255."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    methods = {
        "FGSM": "fgsm",
        "F+FGSM": "fast",
        "Mask": "mask",
        "Mask-Fixed": "mask_fixed",
        "Str2": "str2",
        "Smooth": "smooth",
        "GradNorm": "gradnorm",
        "WeightNorm": "weightnorm",
    }
    radii = {"eps": [levels / 255 for levels in range(2, 17, 2)]}
    rows = cross(methods, radii, fields={"eval.suites": "pgd-50-10"})
    return Study("Larger perturbations", rows, seeds=(0,), against="eps")

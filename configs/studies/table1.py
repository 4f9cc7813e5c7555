"""Table 1: starts."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    methods = {"PGD-10": "pgd10", "F+FGSM": "fast", "Mask": "mask", "Mask-Fixed": "mask_fixed"}
    rows = cross(methods, published="PreActResNet-18")
    return Study("Data initialisation", rows)

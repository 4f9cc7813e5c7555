"""Table 4: regularisers."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    methods = {
        "PGD-10": "pgd10",
        "GradAlign": "gradalign",
        "GradNorm": "gradnorm",
        "WeightNorm": "weightnorm",
    }
    rows = cross(methods, published="PreActResNet-18")
    return Study("Optimisation", rows)

"""Section 3.3: seconds per epoch. Run it alone on its machine."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    methods = {
        "FGSM": "fgsm",
        "WeightNorm": "weightnorm",
        "GradAlign": "gradalign",
        "GradNorm": "gradnorm",
    }
    rows = cross(methods, fields={"train.epochs": 4, "eval.suites": ()}, published="costs")
    return Study("Cost of an epoch", rows, seeds=(0,))

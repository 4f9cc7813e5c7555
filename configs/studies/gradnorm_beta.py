"""GradNorm's beta, which the paper does not give, chosen on held-out training images."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    betas = {"method.gradnorm_weight": (0.01, 0.03, 0.1, 0.3, 1, 3)}
    held_out = {"data.validation_size": 1000, "eval.split": "validation", "eval.suites": "race"}
    rows = cross({"GradNorm": "gradnorm"}, betas, fields=held_out)
    return Study("GradNorm's beta", rows, seeds=(0,), against="method.gradnorm_weight")

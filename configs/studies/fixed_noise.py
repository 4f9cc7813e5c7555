"""Section 3.1: one noise pattern per image works as well as fresh noise."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    methods = {"F+FGSM": "fast", "F+FGSM, fixed noise": "fast_fixed"}
    rows = cross(methods, fields={"eval.suites": "pgd-50-10"}, published="PreActResNet-18")
    return Study("Fixed noise", rows)

"""Figure 6: the input-gradient norm through a collapse."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    rows = cross({"FGSM": "fgsm"}, fields={"eval.suites": "pgd-50-10"})
    return Study("Gradient norm", rows, curve="gradient_norm")

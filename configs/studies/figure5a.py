"""Figure 5(a): activation functions."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    activations = {"model.activation": ("relu", "silu", "elu", "softplus", "gelu")}
    rows = cross({"FGSM": "fgsm"}, activations, fields={"eval.suites": "pgd-50-10"})
    return Study("Activations", rows)

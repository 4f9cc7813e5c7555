"""Figure 4: the stride of the first convolution."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    rows = cross(
        {"FGSM": "fgsm"}, {"model.first_stride": (1, 2, 3)}, fields={"eval.suites": "pgd-50-10"}
    )
    return Study("First stride", rows)

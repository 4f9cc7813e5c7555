"""Figure 3: a vision transformer with plain FGSM."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    rows = cross({"CVT": "cvt"}, {"eps": ("8/255", "16/255")}, fields={"eval.suites": "pgd-50-10"})
    return Study("CVT", rows)

"""Figure 5(b): the smoothness of softplus. The values of alpha other than 2 are our choice."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    rows = cross(
        {"Smooth": "smooth"},
        {"model.softplus_alpha": (1, 2, 5, 10, 20)},
        fields={"eval.suites": "pgd-50-10"},
    )
    return Study("Softplus alpha", rows, against="model.softplus_alpha")

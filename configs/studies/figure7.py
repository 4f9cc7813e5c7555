"""Figure 7: WeightNorm's lambda."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    weights = {"method.weightnorm_weight": (3, 6, 9, 12)}
    rows = cross({"WeightNorm": "weightnorm"}, weights, fields={"eval.suites": "pgd-50-10"})
    return Study("WeightNorm's lambda", rows, against="method.weightnorm_weight")

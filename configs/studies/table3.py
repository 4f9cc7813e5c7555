"""Table 3: network structure."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    methods = {"PGD-10": "pgd10", "Str2": "str2", "Smooth": "smooth"}
    rows = cross(methods, published="PreActResNet-18")
    return Study("Network structure", rows)

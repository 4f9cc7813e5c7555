"""Table 2 and Figure 2: mask ratios, random and fixed."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    methods = {"Mask": "mask", "Mask-Fixed": "mask_fixed"}
    rows = cross(
        methods,
        {"method.mask_ratio": (0, 0.1, 0.2, 0.3, 0.4, 0.5)},
        fields={"eval.suites": "pgd-50-10"},
        published="PreActResNet-18",
    )
    return Study("Mask ratios", rows, against="method.mask_ratio")

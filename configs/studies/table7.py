"""Table 7: CIFAR-100."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    methods = {
        "FGSM": "cifar100+fgsm",
        "Mask": "cifar100+mask",
        "Mask-Fixed": "cifar100+mask_fixed",
        "Smooth": "cifar100+smooth",
        "Str2": "cifar100+str2",
        "GradNorm": "cifar100+gradnorm",
        "WeightNorm": "cifar100+weightnorm",
    }
    rows = cross(methods, fields={"eval.suites": "pgd-50-10"}, published="CIFAR-100")
    return Study("CIFAR-100", rows)

"""Table 6, and the paper's best model: WideResNet-34-10."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    methods = {
        "F+FGSM": "wrn+fast",
        "GradAlign": "wrn+gradalign",
        "PGD-10": "wrn+pgd10",
        "Mask": "wrn+mask",
        "Mask-Fixed": "wrn+mask_fixed",
        "Smooth": "wrn+smooth",
        "Str2": "wrn+str2",
        "GradNorm": "wrn+gradnorm",
        "WeightNorm": "wrn+weightnorm",
        "Str2 + Smooth": "wrn+str2+smooth",
    }
    rows = cross(methods, published="WideResNet-34-10")
    return Study("WideResNet-34-10", rows)

"""Table 5: tricks combined."""

from fgsm_jax.studies import Study, cross


def get_study() -> Study:
    methods = {
        "Mask + Str2": "mask+str2",
        "Mask + Smooth": "mask+smooth",
        "Mask + WeightNorm": "mask+weightnorm",
        "Str2 + Smooth": "str2+smooth",
        "Str2 + Smooth + WeightNorm": "str2+smooth+weightnorm",
    }
    rows = cross(methods, published="PreActResNet-18")
    return Study("Combined tricks", rows)

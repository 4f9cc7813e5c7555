"""PreActResNet-18, Str2 + Smooth + WeightNorm. Table 5 of the paper.

Published: 81.2% clean, 49.6% PGD-50-10, 46.0% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("str2", "smooth", "weightnorm")

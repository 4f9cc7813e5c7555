"""PreActResNet-18, Mask + WeightNorm. Table 5 of the paper.

Published: 81.7% clean, 46.9% PGD-50-10, 42.8% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("mask", "weightnorm")

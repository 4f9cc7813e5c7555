"""PreActResNet-18 on CIFAR-100, WeightNorm. Table 7 of the paper.

Published: 52.8% clean, 23.1% PGD-50-10.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("cifar100", "weightnorm")

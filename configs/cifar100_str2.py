"""PreActResNet-18 on CIFAR-100, Str2. Table 7 of the paper.

Published: 57.9% clean, 25.2% PGD-50-10.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("cifar100", "str2")

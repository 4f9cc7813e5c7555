"""PreActResNet-18 on CIFAR-100, FGSM. Table 7 of the paper.

Published: 46.7% clean, 0.0% PGD-50-10.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("cifar100", "fgsm")

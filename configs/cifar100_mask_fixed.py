"""PreActResNet-18 on CIFAR-100, Mask-Fixed. Table 7 of the paper.

Published: 52.3% clean, 22.4% PGD-50-10.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("cifar100", "mask_fixed")

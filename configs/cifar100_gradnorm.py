"""PreActResNet-18 on CIFAR-100, GradNorm. Table 7 of the paper.

Published: 51.6% clean, 22.3% PGD-50-10.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("cifar100", "gradnorm")

"""FGSM-PGI (MEP) on ResNet-18, with its authors' 110 epochs.

Published: 81.72% clean, 49.00% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("resnet18", "pgi")

"""NuAT-WA on ResNet-18, with its authors' recipe.

Published: 82.21% clean, 50.75% under an early version of AutoAttack. They choose the epoch by
7-step FGSM; the monitor uses PGD-10.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    config = fgsm_jax.compose("resnet18", "nuat")
    config.data.validation_size = 1000
    config.train.epochs = 100
    config.train.batch_size = 64
    config.train.schedule = "cyclic"
    config.train.peak = 0.25
    config.train.momentum_dip = 0.1
    config.train.average_window = 5000 / 76_500  # A decay of 0.9998.
    config.monitor.size = 1000
    config.eval.checkpoint = "best"
    return config

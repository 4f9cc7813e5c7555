"""The speedrun's recipe at 0.3 PFLOP, which `make cifar` trains on a CPU.

It is scored on held-out training images, so that changes can be tried without using up the test.
"""

import ml_collections

import fgsm_jax

FIELDS = {
    "data.validation_size": 2000,
    "data.crop_flip_shift": 1 / 32,
    "model.width": 56,
    "train.epochs": 8,
    "train.muon_rate": 0.04,
    "train.learning_rate": 0.4,
    "train.weight_decay": 1.25e-4,
    "eval.split": "validation",
    "eval.suites": "race",
}


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.override(fgsm_jax.compose("speedrun_net", "muon"), FIELDS)

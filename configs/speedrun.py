"""The most robust CIFAR-10 model that we can train with 2.4 PFLOP, a tenth of the paper's budget.

It is FGSM training of a three-stage PreActResNet with Muon, as docs/speedrun.md describes.
"""

import ml_collections

import fgsm_jax

FIELDS = {
    "data.validation_size": 2000,
    "method.step_ratio": 1.15,
    "method.project": False,
    "method.label_smoothing": 0.3,
    "train.epochs": 24,
    "train.average_window": 0.05,
    "train.batch_size": 256,
    "train.muon_rate": 0.035,
    "train.learning_rate": 0.4,
    "train.weight_decay": 1.25e-4,
    "eval.suites": "race",
}


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.override(fgsm_jax.compose("speedrun_net", "muon"), FIELDS)

"""Fast adversarial training and robustness evaluation in JAX."""

from fgsm_jax import signals

# `python -m fgsm_jax.main` spends its first seconds in the imports below.
signals.guard_start_up()

from fgsm_jax.config.loading import load_config
from fgsm_jax.config.presets import compose, override
from fgsm_jax.devices import BATCH_AXIS
from fgsm_jax.errors import InputError, RunError
from fgsm_jax.evaluation.cascade import evaluate
from fgsm_jax.evaluation.checks import RobustnessWarning
from fgsm_jax.evaluation.pgd import PGD
from fgsm_jax.evaluation.report import Report
from fgsm_jax.evaluation.surface import loss_surface
from fgsm_jax.evaluation.transfer import Transfer
from fgsm_jax.experiment.assessment import official_autoattack
from fgsm_jax.experiment.revisit import evaluate_run
from fgsm_jax.experiment.run import Run, train
from fgsm_jax.experiment.stored import export, import_checkpoint, load
from fgsm_jax.experiment.wiring import load_data, make_trainer
from fgsm_jax.methods import Stateful, Step
from fgsm_jax.methods.attacks import fgsm
from fgsm_jax.models.network import Classifier
from fgsm_jax.threat import Threat
from fgsm_jax.training.trainer import Batch
from fgsm_jax.version import __version__

__all__ = [
    "BATCH_AXIS",
    "PGD",
    "Batch",
    "Classifier",
    "InputError",
    "Report",
    "RobustnessWarning",
    "Run",
    "RunError",
    "Stateful",
    "Step",
    "Threat",
    "Transfer",
    "__version__",
    "compose",
    "evaluate",
    "evaluate_run",
    "export",
    "fgsm",
    "import_checkpoint",
    "load",
    "load_config",
    "load_data",
    "loss_surface",
    "make_trainer",
    "official_autoattack",
    "override",
    "train",
]

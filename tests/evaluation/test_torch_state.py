"""A PyTorch module is scored in eval mode and in the recorded precision, and is left unchanged."""

import copy
import random

import jax
import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import PGD, InputError, evaluate
from fgsm_jax.evaluation.randomized import AveragedAPGD
from tests.support import linear_problem

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")

MODEL, IMAGES, LABELS, RADII = linear_problem(32)
EPS = float(np.median(RADII))


class Linear(torch.nn.Module):
    """`MODEL`, with `transform(module, logits)` applied to its output."""

    def __init__(self, transform=lambda module, logits: logits):
        super().__init__()
        weights = jax.jacobian(lambda x: MODEL(x[None])[0])(IMAGES[0]).reshape(2, -1)
        self.weight, self.transform = torch.nn.Parameter(torch.tensor(np.array(weights))), transform

    def forward(self, x):
        return self.transform(self, (x.permute(0, 2, 3, 1).flatten(1) - 0.5) @ self.weight.T)


def assert_exact(module, **options):
    report = evaluate(module, IMAGES, LABELS, eps=EPS, suite="fgsm", **options)
    np.testing.assert_array_equal(report.robust, RADII > EPS)
    return report


def test_a_backbone_under_no_grad_is_refused():
    class Frozen(Linear):
        def forward(self, x):
            with torch.no_grad():
                features = super().forward(x)
            return features + 0 * self.weight.sum()

    with pytest.raises(InputError, match="no_grad"):
        evaluate(Frozen().eval(), IMAGES, LABELS, suite="pgd-50-10")


def test_training_mode_gives_the_eval_mode_result():
    module = Linear(lambda module, logits: logits.flip(1) if module.training else logits)
    assert_exact(module)
    assert module.training


def test_an_nnx_module_is_scored_in_eval_mode_and_keeps_its_own():
    from flax import nnx

    class ModeDependent(nnx.Module):
        def __init__(self):
            self.deterministic = False

        def __call__(self, x):
            return MODEL(x) if self.deterministic else -MODEL(x)

    assert_exact(module := ModeDependent())
    assert not module.deterministic


def test_probabilities_are_attacked_or_refused():
    assert_exact(Linear(lambda _, logits: logits.softmax(1)))
    with pytest.raises(InputError, match="saturated"):
        assert_exact(Linear(lambda _, logits: (9 * logits).half().softmax(1)))


@pytest.mark.parametrize("api", ["legacy", "fp32_precision", "ieee", "autocast"])
def test_verdicts_have_the_recorded_precision(api):
    backends, settings = torch.backends, []
    operations = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv

    def record_settings(module, logits):
        settings.append({logits.dtype, *(operation.fp32_precision for operation in operations)})
        return logits

    defaults = [operation.fp32_precision for operation in operations]
    try:
        if api == "legacy":
            torch.set_float32_matmul_precision("medium")
        elif api != "autocast":
            backends.cuda.matmul.fp32_precision = "tf32"
            backends.cudnn.conv.fp32_precision = "ieee" if api == "ieee" else "tf32"
        before = [operation.fp32_precision for operation in operations]
        with torch.autocast("cpu", torch.bfloat16, enabled=api == "autocast"):
            report = assert_exact(Linear(record_settings))
        assert [operation.fp32_precision for operation in operations] == before
    finally:
        torch.set_float32_matmul_precision("highest")
        for operation, default in zip(operations, defaults, strict=True):
            operation.fp32_precision = default
    # The last pass scores the returned images.
    assert settings[-1] <= {torch.float32, "ieee", "none"}
    assert report.settings["verdict_precision"] == "float32"


def test_a_modules_own_autocast_is_recorded():
    module = Linear()
    module.forward = torch.autocast("cpu", torch.bfloat16)(module.forward)
    assert evaluate(module, IMAGES, LABELS, eps=0).settings["verdict_precision"] == "bfloat16"


def test_rand_has_one_result_for_each_seed():
    def add_noise(module, logits):
        return logits + torch.randn_like(logits) + random.random() * np.random.normal()

    def attack(seed):
        torch.seed()
        return evaluate(Linear(add_noise), IMAGES, LABELS, suite=AveragedAPGD(steps=3), seed=seed)

    first, repeated, other = map(attack, (0, 0, 1))
    np.testing.assert_array_equal(first.adversarial, repeated.adversarial)
    assert first.mean_accuracy == repeated.mean_accuracy != other.mean_accuracy


@pytest.mark.parametrize("seed", range(6))
def test_a_module_is_unchanged_whether_it_is_scored_or_refused(seed):
    rng = np.random.default_rng(seed)

    class Observer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("call_count", torch.zeros(()))
            self.register_buffer("last_mean", torch.zeros(()))
            self.scale = torch.nn.Parameter(torch.ones(()), requires_grad=bool(rng.integers(2)))

        def forward(self, logits):
            self.call_count += 1
            self.last_mean = logits.detach().mean()
            self.scale.data.add_(1)
            return logits.detach() if seed % 3 == 0 else logits

    module = torch.nn.Sequential(Linear(), Observer(), torch.nn.BatchNorm1d(2), Observer())
    for layer in (module, *module):
        layer.training = bool(rng.integers(2)) and not isinstance(layer, torch.nn.BatchNorm1d)
    before, random_state = copy.deepcopy(module), torch.get_rng_state()
    if seed % 3 == 0:
        with pytest.raises(InputError, match="input gradient"):
            assert_exact(module)
    else:
        assert_exact(module)
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    for parameter, original in zip(module.parameters(), before.parameters(), strict=True):
        assert parameter.grad is None and parameter.requires_grad == original.requires_grad
    assert torch.equal(torch.get_rng_state(), random_state)


def test_jax_keeps_off_its_default_device(monkeypatch):
    """The last CPU device stands for a GPU, on which a first array would preallocate memory."""
    default_device, used_devices = jax.devices("cpu")[-1], set()
    backend_type = type(default_device.client)

    def record_devices(client, program, executable_devices, *arguments, **options):
        used_devices.update(executable_devices)
        return compile_program(client, program, executable_devices, *arguments, **options)

    compile_program = backend_type.compile_and_load
    monkeypatch.setattr(backend_type, "compile_and_load", record_devices)
    module, images, labels = Linear(), IMAGES[:3], LABELS[:3]
    with jax.default_device(default_device):
        fgsm_jax.loss_surface(module, images, labels)
        evaluate(module, images, labels, suite=PGD(2, 1, loss=lambda z, y: z[:, 0] * (2 * y - 1)))
    assert used_devices and default_device not in used_devices


def test_finished_progress_of_a_module_is_not_reused(tmp_path):
    masked = Linear(lambda _, logits: 2 * logits.detach() - logits)
    first = evaluate(masked, IMAGES, LABELS, eps=EPS, suite="fgsm", progress_dir=tmp_path)
    assert first.robust_accuracy == 1
    assert_exact(Linear(), progress_dir=tmp_path)

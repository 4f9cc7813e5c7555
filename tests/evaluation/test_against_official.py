"""The attacks beside the official AutoAttack's code and recorded verdicts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import reference_models
from fgsm_jax import Threat, evaluate
from fgsm_jax.evaluation import apgd, fab, randomized, square
from fgsm_jax.evaluation.attack import Answer, Task

RNG = np.random.default_rng(0)
HIDDEN, OUT = RNG.normal(size=(75, 30)) / 2, RNG.normal(size=(30, 10))
IMAGES = RNG.uniform(-0.1, 1.1, (6, 5, 5, 3)).clip(0, 1)
EPS = 0.01


def network(images, library=jnp):
    hidden, out = (library.asarray(weights) for weights in (HIDDEN, OUT))
    return library.tanh((images.reshape(len(images), -1) - 0.5) @ hidden) @ out


@pytest.fixture(params=["Linf", "L2"])
def official(float64, request):
    """The package, a model that records its inputs, those inputs, and the task for our attacks."""
    torch, package = pytest.importorskip("torch"), pytest.importorskip("pyautoattack")
    seen = []

    def model(images):
        seen.append(images.detach().numpy().copy())
        return network(images, torch)

    ranking = np.argsort(-np.asarray(network(IMAGES)), axis=1)
    torch.set_default_dtype(torch.float64)
    threat = Threat.parse(request.param, EPS if request.param == "Linf" else 5 * EPS)
    adversary = package.AutoAttack(model, norm=request.param, eps=threat.eps, seed=0, device="cpu")
    x, y, targets = map(torch.tensor, (IMAGES, ranking[:, 0], ranking[:, 1]))
    yield adversary, (x, y, targets), seen, Task(IMAGES, ranking[:, 0], ranking[:, 1], None, threat)
    torch.set_default_dtype(torch.float32)


def iterates(attack, task, state):
    """The state at the end, and the points of each step's last call of the model."""

    def step(state, count):
        counts = jnp.full(len(IMAGES), count)
        for move in attack.moves():
            points = attack.query(task, state, counts)
            answer = Answer(points, network(points))
            if move.loss:

                def loss(x, move=move):
                    return move.loss(network(x), task.labels, task.targets)

                gradient = jax.grad(lambda x: loss(x).sum())(points)
                answer = answer._replace(loss=loss(points), gradient=gradient)
            state = move.update(task, state, counts, answer)
        return state, points

    return jax.lax.scan(step, state, jnp.arange(attack.length))


@pytest.mark.parametrize("targeted", [False, True])
def test_apgd_follows_the_official_iterates(official, targeted):
    adversary, (x, y, targets), seen, task = official
    theirs = adversary.apgd_targeted if targeted else adversary.apgd
    theirs.init_hyperparam(x)
    theirs.y_target = targets
    theirs.attack_single_run(x, y)
    attack = apgd.APGD(targeted)
    state, ours = iterates(attack, task, attack.init_at(jnp.asarray(seen[0]), task))
    np.testing.assert_allclose(ours, seen, atol=1e-9)
    assert (state.size < task.threat.eps).all()


def test_the_dlr_of_rand_follows_the_official_iterates(official):
    adversary, (x, y, _), seen, task = official
    adversary.apgd.loss = "dlr"
    adversary.apgd.init_hyperparam(x)
    adversary.apgd.attack_single_run(x, y)
    attack, start = randomized.AveragedAPGD(on_dlr=True), jnp.asarray(seen[0])
    state = randomized.State(attack.init_at(start, task), start, jnp.zeros(len(start), bool))
    np.testing.assert_allclose(iterates(attack, task, state)[1][:-1], seen, atol=1e-9)


def test_fab_follows_the_official_iterates(official, monkeypatch):
    monkeypatch.setattr(
        "torch.Tensor.float", lambda tensor: tensor.double()
    )  # It casts to float32.
    adversary, (x, y, _), seen, task = official
    adversary.fab.target_class = 2
    adversary.fab.attack_single_run(x, y, is_targeted=True)
    ours = iterates(fab.FAB(), task, jnp.asarray(IMAGES))[1]
    # Its last 200 passes linearise and classify by turns.
    np.testing.assert_allclose(ours[:30], seen[-199::2][:30], atol=1e-6)


def test_schedules():
    assert np.flatnonzero(apgd.window_lengths(100)).tolist() == [22, 41, 57, 70, 80, 87, 93, 99]
    assert square.sides(32, 32)[:8].tolist() == [29, 20, 14, 10, 7, 5, 4, 3]


@pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")
@pytest.mark.parametrize("attack", ["apgd-ce", "apgd-t", "fab-t", "square"])
@pytest.mark.slow_after_first
def test_each_attack_breaks_what_the_official_one_broke(attack, shared, real_data):
    model = reference_models.load("cifar10_resnet2b", shared / "reference", real_data)
    images, labels = model.images[model.rows], model.labels[model.rows]
    hard = ~model.verdicts[attack].any(axis=0) & (
        np.argmax(model.jax_model(images / 255), 1) == labels
    )
    report = evaluate(
        model.jax_model, images[hard][:32], labels[hard][:32], eps=model.eps, suite=attack
    )
    assert report.clean_accuracy == 1
    assert report.robust.sum() <= 2


@pytest.mark.slow
def test_the_clean_and_pgd_accuracies_of_a_public_model(shared, real_data):
    model = reference_models.load("cifar10_resnet2b", shared / "reference", real_data)
    assert evaluate(model.jax_model, model.images, model.labels, eps=0).clean_accuracy == 0.6925
    # Its published PGD figure is from a targeted attack. APGD-CE raises the same loss as ours.
    images, labels = model.images[model.rows], model.labels[model.rows]
    report = evaluate(model.jax_model, images, labels, eps=model.eps, suite="pgd-50-10")
    assert (report.robust != model.verdicts["apgd-ce"][0]).sum() <= 2


def test_exactly_the_sizes_on_which_the_official_l2_square_fails_are_refused():
    torch = pytest.importorskip("torch")
    from benchmarks import peers
    from fgsm_jax import InputError
    from fgsm_jax.bridge import official

    def compute_logits(x):
        return torch.eye(4)[[0] * len(x)] + 0 * x.sum()

    adversary = peers.AutoAttack(compute_logits, norm="L2", eps=0.5, seed=0, device="cpu")
    adversary.square.n_queries, refused = 3, []
    for height, width in [*((side, side) for side in range(5, 40)), (32, 48), (48, 32), (32, 40)]:
        try:
            adversary.square.perturb(torch.full((1, 1, height, width), 0.5), torch.zeros(1).long())
        except RuntimeError:
            refused.append((height, width))
            with pytest.raises(InputError, match=f"fails on {height}x{width}"):
                official.check_problem((height, width, 1), 4, "l2")
        else:
            official.check_problem((height, width, 1), 4, "l2")
    assert {(12, 12), (24, 24), (32, 48)} <= set(refused)

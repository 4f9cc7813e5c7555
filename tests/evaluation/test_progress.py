"""A long evaluation says how long it will take, and keeps its work when it is stopped."""

import jax
import numpy as np
import pytest

from fgsm_jax import InputError, evaluate
from fgsm_jax.evaluation import forecast, ledger, scheduler
from fgsm_jax.evaluation.apgd import APGD
from tests.support import linear_problem

pytestmark = pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")


def test_an_evaluation_first_says_its_time_and_cheaper_choices(monkeypatch, capsys):
    monkeypatch.setattr(forecast, "_seconds_per_pass", lambda *_: 0.01)
    monkeypatch.setattr(scheduler, "run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        evaluate(*linear_problem(100, classes=10)[:3])
    # APGD makes 10 runs of 101 gradients, FAB 9 of 100 three-pass steps, and Square 5,001 passes.
    hours = 100 * (10 * 101 * 2 + 9 * 100 * 3 + 5001) * 0.01 / 3600
    line = capsys.readouterr().err
    assert f"about {0.6 * hours:.1f} hours, or {hours:.1f} hours if no image breaks" in line
    assert (
        "the suite race (" in line
        and "the suite apgd (20 minutes)" in line
        and "eval.size=10 (10 minutes)" in line
    )


def test_a_stopped_evaluation_keeps_its_work_and_refuses_another(tmp_path, monkeypatch):
    model, images, labels, _ = linear_problem(classes=8)
    options = {"eps": 0.01, "suite": [APGD(steps=20), APGD(True, steps=20)], "batch_size": 8}
    step, looks = scheduler._Block._step, []

    def counted(self):
        looks.append(1)
        if len(looks) == stop_at:
            raise KeyboardInterrupt
        return step(self)

    monkeypatch.setattr(scheduler._Block, "_step", counted)
    monkeypatch.setattr(ledger, "_SECONDS_BETWEEN_SAVES", 0)
    stop_at = None
    expected = evaluate(model, images, labels, **options)
    total, stop_at = len(looks), len(looks) * 5 // 3
    with pytest.raises(KeyboardInterrupt):
        evaluate(model, images, labels, progress_dir=tmp_path, **options)
    looks.clear()
    resumed = evaluate(model, images, labels, progress_dir=tmp_path, **options)
    assert len(looks) < total / 2
    np.testing.assert_array_equal(resumed.robust, expected.robust)
    assert resumed.accuracy_after == expected.accuracy_after
    assert resumed.passes == pytest.approx(expected.passes, rel=0.15)

    other_weights = linear_problem(classes=8, seed=1)[0]
    for arguments, changes, cause in [
        ((other_weights, images, labels), {}, "weights"),
        ((lambda x: model(2 * jax.lax.stop_gradient(x) - x), images, labels), {}, "model code"),
        ((model, images[::-1], labels), {}, "data"),
        ((model, images, labels), {"eps": 0.02}, "eps"),
    ]:
        with pytest.raises(InputError, match=f"other {cause}"):
            evaluate(*arguments, progress_dir=tmp_path, **options | changes)


def test_damaged_progress_is_done_again(tmp_path, capsys):
    model, images, labels, radii = linear_problem()
    (tmp_path / "progress-0.npz").write_bytes(b"PK\3\4 cut")
    report = evaluate(model, images, labels, eps=0.02, suite="fgsm", progress_dir=tmp_path)
    np.testing.assert_array_equal(report.robust, radii > 0.02)
    assert "done again" in capsys.readouterr().err

"""Any workdir name works or is refused before training, and nothing beside it is touched."""

import random
import shutil

import pytest

import fgsm_jax
from fgsm_jax import InputError, train
from fgsm_jax.experiment import run
from tests import support
from tests.support import Small, tiny

CONFIG = tiny({"model.name": Small, "monitor.size": 0, "train.epochs": 1})
PIECES = [*"[]*?{}()%#&|;:'\"\\ ~$=,+@!\n\té論", "**", "%20", "..x", "seed", "0", "-"]


@pytest.fixture(scope="module")
def neighbour(tmp_path_factory):
    return train(CONFIG, tmp_path_factory.mktemp("neighbour"))


def random_name(seed):
    rng = random.Random(seed)
    return "/".join("".join(rng.choices(PIECES, k=5)) for _ in range(2))


@pytest.mark.parametrize("name", ["seed[0]", "[2027] thesis/run", "seed?", "*", "50% (v2)/é"])
def test_names_that_people_use_work(name, neighbour, tmp_path):
    before = support.snapshot(shutil.copytree(neighbour.workdir, tmp_path / "seed0"))
    assert train(CONFIG, tmp_path / name).results == neighbour.results
    assert fgsm_jax.load(tmp_path / name).digest() == neighbour.classifier.digest()
    assert support.snapshot(tmp_path / "seed0") == before


@pytest.mark.parametrize(
    "name", [*map(random_name, range(8)), "a.orbax-checkpoint-tmp", "a.__lock"]
)
@pytest.mark.slow_after_first
def test_any_name_works_or_is_refused_before_training(name, neighbour, tmp_path, monkeypatch):
    started, loop = [], run._loop
    monkeypatch.setattr(run, "_loop", lambda *given: started.append(1) or loop(*given))
    try:
        train(CONFIG, tmp_path / name)
    except InputError:
        assert not started
    else:
        assert fgsm_jax.load(tmp_path / name).digest() == neighbour.classifier.digest()
    assert [path.name for path in tmp_path.iterdir()] == [name.partition("/")[0]]


@pytest.mark.parametrize("path", ["gs://bucket/seed[0]", "ftp://host/run"])
def test_remote_paths_that_cannot_work_are_refused(path):
    with pytest.raises(InputError, match="gs://"):
        train(CONFIG, path)

PYTHON ?= python3
BIN := .venv/bin
MAIN := $(BIN)/python -m fgsm_jax.main
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: setup quickstart cifar test test-slow lint bench results

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: .venv/core
	$(BIN)/pip install --quiet --editable '.[dev]'
	# Its metadata pins an old requests and pulls in torchvision; its PGD needs neither.
	$(BIN)/pip install --quiet --no-deps torchattacks==3.5.1
	touch $@

setup: .venv/dev

quickstart: .venv/core
	$(MAIN) --config=configs/quickstart.py --workdir=runs/quickstart_fgsm
	$(MAIN) --config=configs/quickstart.py --workdir=runs/quickstart_str2_smooth \
		--config.model.first_stride=2 --config.model.activation=softplus
	$(MAIN) report runs/quickstart_fgsm runs/quickstart_str2_smooth --out=runs/reports/quickstart

cifar: .venv/core
	$(MAIN) --config=configs/speedrun_small.py --workdir=runs/cifar $(FLAGS)

test: setup
	FGSM_JAX_TEST_FAST_COMPILE=1 $(PYTEST) -m 'not slow'

test-slow: setup
	$(PYTEST) -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck launch/*.sh launch/*.sbatch .ci/run

bench: setup
	$(BIN)/python -m benchmarks.run $(FLAGS)

results: .venv/core
	for study in tricks claims speedrun_search speedrun_result; do \
		$(MAIN) report configs/studies/$$study.py --root=results/runs \
			--out=results/$$study || exit; \
	done

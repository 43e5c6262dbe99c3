PYTHON ?= python3
LESSON ?= backdoor
BASE ?= main
BIN := .venv/bin
READY := .venv/.ready
MAINTAIN := $(BIN)/python -m causalnb.course.maintenance
# One thread a process, since pytest already fills the cores.
ONE_THREAD := $(foreach pool,OMP OPENBLAS MKL RAYON,$(pool)_NUM_THREADS=1) TOKENIZERS_PARALLELISM=false
PYTEST := $(ONE_THREAD) $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: run test test-changed lab setup browser export check results docs bench coverage test-placement test-gpu

run: $(READY)  ## execute one lesson: make run LESSON=tde
	$(BIN)/causalnb run $(LESSON)

test: check browser  ## every check, every test, and every lesson at quick size
	$(PYTEST)
	$(PYTEST) --simulated-cuda -m "gpu and not lesson"

test-changed: $(READY)  ## only the tests and lessons touched by what differs from BASE
	$(BIN)/nbdev-export
	$(PYTEST) --changed=$(BASE)

lab: $(READY)  ## open the course in JupyterLab
	$(BIN)/jupyter lab nbs/index.ipynb --ip=127.0.0.1 --ServerApp.root_dir=. $(if $(filter 0,$(shell id -u)),--allow-root)

setup: $(READY)

$(READY): settings.ini constraints.txt setup.py pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --use-pep517 --constraint constraints.txt --editable ".[dev,lab]"
	touch $@

browser: $(READY)  ## Chromium, for the test of JupyterLab, which is skipped if there is none
	-command -v chromium || $(if $(filter 0,$(shell id -u)),(apt-get update -qq && apt-get install -qq -y chromium) ||) $(BIN)/playwright install chromium

export: $(READY)  ## notebooks -> package, README, map and results page
	$(BIN)/ruff format nbs tests benchmarks setup.py
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	$(MAINTAIN) pages

check: $(READY)  ## lint, types, layers, and that generated files are current
	$(BIN)/ruff check .
	$(BIN)/ruff format --check nbs tests benchmarks setup.py
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(MAINTAIN) check

results: $(READY)  ## rerun changed lessons at full size and save their outputs
	$(MAINTAIN) results
	$(MAINTAIN) pages

docs: $(READY)  ## the site, in build/book/_site; needs Quarto
	$(MAINTAIN) docs

bench: $(READY)  ## timings beside peers, written into the manual: make bench [ONLY="effect graph"]
	$(BIN)/python benchmarks/run.py $(ONLY)

coverage: $(READY)  ## how often intervals hold the truth, in simulation
	for script in benchmarks/*_coverage.py benchmarks/*_accuracy.py; do echo $$script; $(BIN)/python $$script || exit; done

test-placement: $(READY)  ## the GPU tests and lessons, on a simulated device
	$(PYTEST) --simulated-cuda -m gpu

test-gpu:  ## on the interpreter at hand, with its own CUDA torch; installs nothing
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'make test-gpu needs CUDA, and this torch finds none.')"
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON) -m pytest -m gpu $$(grep -l mark.gpu tests/test_*.py) --durations=10

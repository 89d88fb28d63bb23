# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
OLD_PYTHON ?= python3.10
BIN = $(VENV)/bin
PYTEST = -m pytest -n 2 --dist loadfile

.PHONY: demo test test-slow lint test-gpu test-old test-oracle bench soak soak-s3 docs site hooks

$(VENV)/.audio: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[audio,report]'
	touch $@

$(VENV)/.dev: $(VENV)/.audio
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/.docs: $(VENV)/.audio
	$(BIN)/python -m pip install --quiet --editable '.[docs]'
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps tf-models-official tf-keras py-spy
	touch $@

$(VENV)/.gpu: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet 'tensorflow[and-cuda]'
	touch $@

.venv-old/.dev: setup.cfg
	$(OLD_PYTHON) -m venv .venv-old
	.venv-old/bin/python -m pip install --quiet --editable '.[dev]' \
		tensorflow==2.19.0 keras==3.9.0 numpy==1.26.4 absl-py==2.1.0 \
		soundfile==0.13.1 soxr==0.5.0.post1 matplotlib==3.8.4
	touch $@

.venv-oracle/.installed:
	$(PYTHON) -m venv .venv-oracle
	.venv-oracle/bin/python -m pip install --quiet torch transformers
	touch $@

demo: $(VENV)/.audio
	rm -rf runs/demo
	$(BIN)/python examples/synthesize_recordings.py runs/demo/recordings
	$(BIN)/python -m tfloop.prepare --audio_dir=runs/demo/recordings --output_dir=runs/demo/data
	$(BIN)/python -m tfloop.train --flagfile=runs/demo/data/data.cfg --model_dir=runs/demo/run \
		--epochs=15 --cpu_replicas=2

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m 'not gpu and not oracle and not slow'

test-slow: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m 'not gpu and slow'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-gpu: $(VENV)/.gpu
	TFLOOP_TEST_GPU=1 $(BIN)/python -m pytest -m 'gpu or placement'

test-old: .venv-old/.dev
	.venv-old/bin/python $(PYTEST) -m 'not gpu and not oracle'

test-oracle: $(VENV)/.dev .venv-oracle/.installed
	TFLOOP_ORACLE=.venv-oracle/bin/python $(BIN)/python -m pytest -m oracle -s

bench: export TFLOOP_BENCH_RESULTS = $(VENV)/bench.jsonl
bench: $(VENV)/.bench $(if $(shell command -v nvidia-smi),$(VENV)/.gpu)
	rm -f $(TFLOOP_BENCH_RESULTS)
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/pauses.py
	$(BIN)/python benchmarks/exchanges.py
	$(BIN)/python benchmarks/end_to_end.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/feeding.py
	$(BIN)/python benchmarks/indexing.py
	$(BIN)/python benchmarks/table.py

soak: $(VENV)/.audio
	$(BIN)/python benchmarks/soak.py

soak-s3: $(VENV)/.dev
	$(BIN)/python benchmarks/bucket_soak.py

docs: $(VENV)/.audio
	$(BIN)/python docs/write_flags.py

# The theme's notice about MkDocs 2 does not apply, since setup.cfg excludes that version.
site: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 TF_CPP_MIN_LOG_LEVEL=2 $(BIN)/python -m mkdocs build

hooks: $(VENV)/.dev
	$(BIN)/pre-commit install

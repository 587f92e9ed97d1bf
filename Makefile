# Each target sets up what it needs under .venv/. STACK is one of those below.
PYTHON ?= python3
STACK ?= current
TESTS ?= -m "not slow and not system and not exhaustive"

BIN := .venv/$(STACK)/bin
UV := .venv/uv/bin/uv
EXTRAS_current := current,plot,test,dev
EXTRAS_ranking := ranking,test
EXTRAS_keras2 := keras2,test
# tensorflow-ranking has no release for a later Python.
VENV_ranking := --python 3.11
# The oldest Keras 3 that is accepted, with the TensorFlow of its time.
EXTRAS_oldest := test
WITH_oldest := keras==3.10.0 tensorflow==2.19.0
VENV_oldest := --python 3.11
# The newest Python that TensorFlow supports. uv finds it on the PATH, or downloads it.
EXTRAS_newest := current
VENV_newest := --python 3.14
EXTRAS_ray := current,test
WITH_ray := "ray[train]"
# keras-hub 0.32 does not import on Keras 3.16, and its byte-pair tokenizer fails with tokenizers 1.
EXTRAS_hub := test
WITH_hub := keras==3.15.1 keras-hub==0.32.0 tensorflow-text grain "tokenizers<1"
VENV_hub := --python 3.11

.PHONY: demo test lint docs stacks bench
.PRECIOUS: .venv/%/installed

demo: .venv/$(STACK)/installed
	$(BIN)/python examples/demo.py

# Hundreds of processes import the package, and PYTHONDONTWRITEBYTECODE would have each compile it.
test: .venv/$(STACK)/installed
	$(BIN)/python -m compileall -q strategy_utils tests/programs
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(TESTS)

lint: .venv/current/installed
	.venv/current/bin/ruff check
	.venv/current/bin/ruff format --check
	.venv/current/bin/mypy
	.venv/current/bin/lint-imports
	.venv/current/bin/python tools/check_private_names.py

# The site goes to .build/site.
docs: .venv/docs/installed
	.venv/docs/bin/mkdocs build

stacks: .venv/current/installed .venv/ranking/installed .venv/keras2/installed

bench: stacks
	.venv/current/bin/python -m benchmarks.speed --chart docs/speed.png

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv

.venv/docs/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv/docs
	$(UV) pip install --quiet --python .venv/docs --group docs
	touch $@

# For the scaling benchmark's peer.
.venv/torch/installed:
	$(PYTHON) -m venv .venv/torch
	.venv/torch/bin/pip install --quiet torch==2.13.0 numpy psutil
	touch $@

.venv/%/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing $(or $(VENV_$*),--python $(PYTHON)) .venv/$*
	$(UV) pip install --quiet --compile-bytecode --python .venv/$* --editable ".[$(EXTRAS_$*)]" $(WITH_$*)
	touch $@

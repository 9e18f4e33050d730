PYTHON ?= python3
TORCH ?= 2.13.0
TEST_ARGS ?= -n 3 --dist loadgroup

export PATH := $(PATH):$(CURDIR)/.tools/bin

.PHONY: demo test lint

demo: .venv-demo/installed
	.venv-demo/bin/train-exporter demo $(FAULT)

test: lint
	scripts/get-tools
	.venv/bin/pytest $(TEST_ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# $(1) is the environment and $(2) what to install in it. The CPU build of torch is a tenth of the default one's size.
define environment
	$(PYTHON) -m venv $(1)
	$(1)/bin/pip install --quiet 'torch==$(TORCH)+cpu' 2>/dev/null \
		|| $(1)/bin/pip install --quiet 'torch==$(TORCH)' --index-url https://download.pytorch.org/whl/cpu \
		|| $(1)/bin/pip install --quiet 'torch==$(TORCH)'
	$(1)/bin/pip install --quiet $(2)
	touch $@
endef

.venv-demo/installed: pyproject.toml train_exporter.pth
	$(call environment,.venv-demo,numpy --editable .)

.venv/installed: pyproject.toml train_exporter.pth
	$(call environment,.venv,--editable '.[dev]')

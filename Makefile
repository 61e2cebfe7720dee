PYTHON ?= python3
BIN := .venvs/dev/bin
DEV := .venvs/dev/.installed
ENGINES := $(patsubst %,.venvs/%/.installed,vllm sglang routers)
DEMO_ENGINE := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo vllm-gpu || echo vllm)
unexport PYTHONDONTWRITEBYTECODE # engines start twice as slowly without bytecode

.PHONY: demo test extended quick lint

demo: .venvs/$(DEMO_ENGINE)/.installed
	.venvs/$(DEMO_ENGINE)/bin/python examples/demo.py

test: $(ENGINES)
	$(BIN)/pytest -m 'not extended'

extended: $(ENGINES)
	$(BIN)/pytest -m extended

quick: $(DEV)
	$(BIN)/pytest -m 'not slow and not engine'

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(DEV): pyproject.toml
	$(PYTHON) -m venv .venvs/dev
	$(BIN)/pip install -q uv
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install -q --python .venvs/dev -e . --group dev
	touch $@

.venvs/%/.installed: scripts/install-engine $(DEV)
	scripts/install-engine $*

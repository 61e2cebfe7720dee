PYTHON ?= python3
MODEL ?= distilbert/distilgpt2
BIN := .venvs/dev/bin
DEV := .venvs/dev/.installed
DEMO_ENGINE := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo vllm-gpu || echo vllm)
unexport PYTHONDONTWRITEBYTECODE # engines start twice as slowly without bytecode
installed = $(patsubst %,.venvs/%/.installed,$1)

# The tests run in parts side by side, each as soon as what it needs is installed.
SIDE_BY_SIDE = $(MAKE) --no-print-directory --keep-going --output-sync=target
TEST := test-vllm test-sglang test-rest test-keeper test-supervisor
OTHER_VERSIONS := vllm-oldest sglang-newest vllm-newest
EXTENDED := extended-vllm extended-sglang $(OTHER_VERSIONS:%=extended-%) extended-standin

.PHONY: demo dist test extended quick lint $(TEST) $(EXTENDED)
.PRECIOUS: .venvs/%/.installed

demo: $(call installed,$(DEMO_ENGINE))
	.venvs/$(DEMO_ENGINE)/bin/python examples/demo.py '$(MODEL)'

dist: $(DEV)
	UV_SYSTEM_CERTS=1 $(BIN)/uv build -q --python .venvs/dev

test:
	$(SIDE_BY_SIDE) --jobs $(TEST)

test-keeper test-supervisor: test-%: $(call installed,routers)
	$(BIN)/pytest -m 'not extended' tests/$*

test-rest: $(call installed,vllm)
	$(BIN)/pytest -m 'not engine and not extended' --ignore tests/keeper --ignore tests/supervisor

test-vllm: $(call installed,vllm)
	$(BIN)/pytest -m 'engine and not extended' -k 'not sglang'

test-sglang: $(call installed,sglang)
	$(BIN)/pytest -m 'engine and not extended' -k sglang

# Only two at a time, since one case can take 13 GiB.
extended:
	$(SIDE_BY_SIDE) --jobs=2 $(EXTENDED)

extended-standin: $(call installed,routers prometheus)
	$(BIN)/pytest -m 'extended and not engine'

extended-vllm: $(call installed,vllm nixl lmcache routers)
	$(BIN)/pytest -m 'extended and engine' -k 'not (sglang or vllm-oldest or vllm-newest)'

extended-sglang: $(call installed,sglang)
	$(BIN)/pytest -m 'extended and engine' -k 'sglang and not sglang-newest'

$(OTHER_VERSIONS:%=extended-%): extended-%: .venvs/%/.installed $(call installed,nixl)
	$(BIN)/pytest -m extended -k $*

quick: $(DEV)
	$(BIN)/pytest -m 'not (slow or engine or extended)'

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(DEV): pyproject.toml
	$(PYTHON) -m venv .venvs/dev
	$(BIN)/pip install -q uv
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install -q --python .venvs/dev -e . --group dev
	touch $@

.venvs/prometheus/.installed: scripts/install-prometheus
	scripts/install-prometheus

.venvs/%/.installed: scripts/install-engine $(DEV)
	scripts/install-engine $*

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
CODE := itp synth experiments scripts tests

MINIMUM := $(VENV)/minimum
# Tests that need no package with its own build of torch.
CORE_TESTS := $(addprefix tests/,columns engine estimators features files streaming tasks database test_contract.py test_model.py)
QUICK_TESTS := $(addprefix tests/,test_contract.py columns files/test_csv_read.py files/test_other_formats.py)

.PHONY: demo test test-minimum test-minimum-quick lint api-docs

demo: $(INSTALLED)
	$(BIN)/itp demo

# Without bytecode, as under PYTHONDONTWRITEBYTECODE, every subprocess of a test would compile the package again.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q itp synth experiments
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# The lowest declared versions are installed in a directory that precedes the venv on the path.
# The quick variant keeps the venv's torch, which is a download of several GB.
test-minimum: MINIMUM_TESTS = $(CORE_TESTS)
test-minimum-quick: MINIMUM_TESTS = $(QUICK_TESTS)
test-minimum-quick: EXCLUDED = torch rtdl-revisiting-models
test-minimum test-minimum-quick: $(INSTALLED)
	rm -rf $(MINIMUM)
	$(BIN)/python -m scripts.list_minimum_versions --extras app cluster sql --exclude $(EXCLUDED) > $(MINIMUM).txt
	$(BIN)/pip install --disable-pip-version-check --quiet --no-compile --no-warn-conflicts --target $(MINIMUM) -r $(MINIMUM).txt
	PYTHONPATH=$(abspath $(MINIMUM)) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p xdist.plugin -n 2 --dist loadfile -W ignore::DeprecationWarning $(MINIMUM_TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check $(CODE)
	$(BIN)/ruff format --check $(CODE)
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m scripts.check_import_cycles

api-docs: $(INSTALLED)
	$(BIN)/python -m scripts.generate_api_docs

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --disable-pip-version-check --editable ".[app,cluster,dev,sql,studies,vision]"
	touch $@

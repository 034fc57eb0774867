# Needs Python 3.11 or later. For another interpreter: make demo PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SLOW := browser or notebook or install or real_model or third_party_app
NODE_APP := tests/pipeline/node_app
unexport PYTHONDONTWRITEBYTECODE # the tests start many processes, which would each compile anew

.PHONY: demo test test-slow test-live lab lint install install-test-apps constraints

demo: $(INSTALLED)
	$(BIN)/evalkit check datasets/support-triage --report reports

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile -m "not ($(SLOW))"

test-slow: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile -m "$(SLOW)"

# Against the real APIs, for each of ANTHROPIC_API_KEY and OPENAI_API_KEY that is set: $0.12 at most.
test-live: $(INSTALLED)
	EVALKIT_LIVE=1 $(BIN)/pytest tests/live

# In a container the user is often root, whom Jupyter turns away unless told.
lab: $(INSTALLED)
	$(BIN)/jupyter lab --allow-root --LabApp.default_url=/lab/tree/notebooks

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt -e ".[dev]"
	@touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "evalkit needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv

# What the third_party_app tests need, apart from Node.js and npm.
install-test-apps: $(NODE_APP)/node_modules/installed .venv-litellm/installed

$(NODE_APP)/node_modules/installed: $(NODE_APP)/package.json
	cd $(NODE_APP) && npm install --no-package-lock --ignore-scripts --no-audit --no-fund --loglevel=error
	@touch $@

# LiteLLM needs an older tokenizers than constraints.txt pins, so it has its own environment.
.venv-litellm/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-litellm
	$(BIN)/uv pip install --quiet --python .venv-litellm -e . litellm==1.117.1
	@touch $@

# Pins what pyproject.toml has gained. To upgrade everything, empty constraints.txt first.
constraints: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate -o constraints.txt

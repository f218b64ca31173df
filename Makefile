PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

export RAY_USAGE_STATS_ENABLED := 0

.PHONY: serve test test-quick lint bench

serve: .venv/.serve
	$(BIN)/serve run serve_config.yaml

# Several dependencies bring a plugin, and pytest would rewrite every module of each.
test: .venv/.dev
	$(BIN)/pytest --disable-plugin-autoload -p timeout -p xdist \
		-n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

# No Ray and no downloads: about two minutes.
test-quick: .venv/.dev
	$(MAKE) test ARGS='-m "not (ray or hub or compiles)" $(ARGS)'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks compare $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[$*]'
	touch $@

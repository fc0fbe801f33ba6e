MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= In three sentences, what is a mixture-of-experts model?
TARGET := $(or $(CARGO_TARGET_DIR),target)
TILEWRIGHT := $(TARGET)/release/tilewright

.PHONY: build run dist test test-python test-wheel

# Naming the extension's package gives the crates the features that the wheel has, so `dist` builds them only once.
build:
	@tools/setup.sh build
	cargo build --release --locked --package tilewright --package tilewright-python --bin tilewright

# A brief tuning, into a table of its own: those in tuning-tables/ were measured at length.
run: build
	$(TILEWRIGHT) tune --model "$$MODEL" --tokens 1,96 --budget 30 --tables $(TARGET)/tables
	$(TILEWRIGHT) generate --model "$$MODEL" --prompt "$$PROMPT" --max-tokens 160 --tables $(TARGET)/tables

export MODEL PROMPT

dist test test-python test-wheel: export PATH := $(CURDIR)/.venv/bin:$(PATH)

dist: build
	@tools/setup.sh dist
	python tools/dist/notices.py >licenses/rust-crates.txt
	tools/dist/archive.sh $(TILEWRIGHT) dist
	maturin build --release --out dist

test:
	@tools/setup.sh test
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	ruff check .
	ruff format --check .
	mypy
	cargo test --workspace --locked --no-fail-fast
	@$(MAKE) --no-print-directory test-python

# With `--tests`, the crates have the features that `cargo test` gives them, so only the extension is left to build.
test-python:
	@tools/setup.sh test
	cargo build --workspace --lib --tests --locked
	ln -sf "$$(realpath $(TARGET))/debug/lib_native.so" runtime/python/tilewright/_native.abi3.so
	PYTHONPATH="$(CURDIR)/runtime/python" pytest --numprocesses 2 --dist worksteal

# The same tests, on the wheel as pip installs it. It is not part of `test`, which a second, optimised build would make too slow.
test-wheel: dist
	@tools/setup.sh test
	rm -rf $(TARGET)/wheel
	pip install --quiet --disable-pip-version-check --no-deps --target $(TARGET)/wheel dist/tilewright-*.whl
	export PYTHONPATH="$$(realpath $(TARGET))/wheel" && $(TARGET)/wheel/bin/tilewright check --only '^canary/' -o $(TARGET)/wheel && pytest

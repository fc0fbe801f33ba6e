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

# Installs the one wheel in a folder as pip would for a user, and tests its command and its package.
define test_wheel
	rm -rf $(TARGET)/wheel
	pip install --quiet --disable-pip-version-check --no-deps --target $(TARGET)/wheel $(1)/tilewright-*.whl
	export PYTHONPATH="$$(realpath $(TARGET))/wheel" && $(TARGET)/wheel/bin/tilewright check --only '^canary/' -o $(TARGET)/wheel && pytest $(2)
endef

# An unoptimised wheel, which shares its crates with `cargo test`.
test-python:
	@tools/setup.sh test
	rm -rf $(TARGET)/debug/wheel
	maturin build --auditwheel skip --compression-method stored --out $(TARGET)/debug/wheel
	$(call test_wheel,$(TARGET)/debug/wheel,--numprocesses 2 --dist worksteal)

# The wheel that is shipped. One test at a time, because on a GPU some of them measure the host's time.
test-wheel: dist
	@tools/setup.sh test
	$(call test_wheel,dist)

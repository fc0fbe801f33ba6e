MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= In three sentences, what is a mixture-of-experts model?
TILEWRIGHT := target/release/tilewright

.PHONY: build run test

build:
	@tools/setup.sh build
	cargo build --release --locked --package tilewright

# A brief tuning, into a table of its own: those in tuning-tables/ were measured at length.
run: build
	$(TILEWRIGHT) tune --model "$$MODEL" --tokens 1,96 --budget 30 --tables target/tables
	$(TILEWRIGHT) generate --model "$$MODEL" --prompt "$$PROMPT" --max-tokens 160 --tables target/tables

export MODEL PROMPT

test: export PATH := $(CURDIR)/.venv/bin:$(PATH)
test:
	@tools/setup.sh test
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	cargo test --workspace --locked --no-fail-fast

CARGO ?= cargo

.PHONY: demo test lint simulate

demo:
	$(CARGO) run --release --locked -- demo

test: lint
	$(CARGO) test --workspace --locked

lint:
	$(CARGO) fmt --all --check
	$(CARGO) check --workspace --locked
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --workspace --no-deps --locked

simulate:
	SCHEDULES=10000 $(CARGO) test --workspace --locked --test fleet simulation -- --nocapture

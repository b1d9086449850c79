CARGO ?= cargo
BENCHES = --manifest-path benches/Cargo.toml
DYNAMO = benches/target/dynamo

.PHONY: demo test lint simulate bench test-gpu

demo:
	$(CARGO) run --release --locked -- demo

test: lint
	$(CARGO) test --workspace --locked

lint:
	$(CARGO) fmt --all --check
	$(CARGO) fmt $(BENCHES) --check
	$(CARGO) check --workspace --locked
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	$(CARGO) clippy $(BENCHES) --all-targets --locked -- -D warnings
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --workspace --no-deps --locked

simulate:
	SCHEDULES=10000 $(CARGO) test --workspace --locked --test fleet simulation -- --nocapture

# On a machine with an NVIDIA card. The test installs NVRTC, which the benchmark then uses too.
test-gpu:
	REAL_GPU=1 $(CARGO) test --locked --target-dir target -p kvatlas-hash gpu::the_kernel
	LD_LIBRARY_PATH="$$(echo $(CURDIR)/target/tmp/nvidia-*/nvidia/cuda_nvrtc/lib):$$LD_LIBRARY_PATH" \
		$(CARGO) bench $(BENCHES) --locked -- gpu

# Dynamo's service listens on every interface, so the run gets a network with nothing but loopback.
bench: $(DYNAMO)/installed
	$(CARGO) build --release --locked --target-dir target
	$(CARGO) bench $(BENCHES) --locked --features peers --no-run
	ulimit -n $$(ulimit -Hn) && unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - \
		$(CARGO) bench $(BENCHES) --frozen --features peers --quiet -- $(ARGS) \
		$(if $(TRACE),--trace '$(abspath $(TRACE))') $(if $(CHART),--chart '$(abspath $(CHART))')

$(DYNAMO)/installed:
	python3 -m venv $(DYNAMO)
	$(DYNAMO)/bin/pip install --quiet ai-dynamo-runtime==1.6.1
	touch $@

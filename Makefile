CARGO ?= cargo
BENCHES = --manifest-path benches/Cargo.toml
DYNAMO = benches/target/dynamo
TOKENIZER = benches/target/tokenizer
PYTHON = target/python
TOOLS = target/tools
PAGE = crates/server/src/api/status

.PHONY: demo test lint e2e lint-scripts simulate bench test-gpu python

demo:
	$(CARGO) run --release --locked -- demo

test: lint
	$(CARGO) test --workspace --locked

lint: python
	cd tests/python && for check in "ruff format --check --no-cache" "ruff check --no-cache" \
		"mypy --cache-dir ../../target/mypy"; do ../../$(PYTHON)/bin/$$check . || exit; done
	$(CARGO) fmt --all --check
	$(CARGO) fmt $(BENCHES) --check
	$(CARGO) check --workspace --locked
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	$(CARGO) clippy $(BENCHES) --all-targets --locked -- -D warnings
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --workspace --no-deps --locked

e2e lint-scripts: export PATH := $(CURDIR)/$(TOOLS)/python/bin:$(PATH):$(CURDIR)/$(TOOLS)/bin
e2e lint-scripts: export PYTHONDONTWRITEBYTECODE = 1

# The tests' own build, so that nothing is compiled twice.
e2e: lint-scripts
	$(CARGO) test --workspace --locked --target-dir target --no-run --quiet
	cd tests/e2e && pytest $(ARGS)

lint-scripts: $(TOOLS)/installed
	cd tests/e2e && ruff format --check --no-cache && ruff check --no-cache && mypy --cache-dir ../../target/mypy-e2e .
	shellcheck tests/e2e/*.sh
	biome ci --indent-style=space --line-width=120 $(PAGE)/page.js $(PAGE)/page.css deploy
	tsc --noEmit --allowJs --checkJs --strict --noUncheckedIndexedAccess --skipLibCheck \
		--target es2023 --module es2022 --moduleDetection force $(PAGE)/page.js

$(TOOLS)/installed: tests/e2e/install.sh tests/e2e/requirements.txt
	tests/e2e/install.sh $(CURDIR)/$(TOOLS)
	touch $@

simulate:
	SCHEDULES=10000 $(CARGO) test --workspace --locked --test fleet simulation -- --nocapture

# On a machine with an NVIDIA card. The test installs NVRTC, which the benchmark then uses too.
test-gpu:
	REAL_GPU=1 $(CARGO) test --locked --target-dir target -p kvatlas-hash gpu::the_kernel
	LD_LIBRARY_PATH="$$(echo $(CURDIR)/target/tmp/nvidia-*/nvidia/cuda_nvrtc/lib):$$LD_LIBRARY_PATH" \
		$(CARGO) bench $(BENCHES) --locked -- gpu

# Dynamo's service listens on every interface, so the run gets a network with nothing but loopback.
bench: $(DYNAMO)/installed $(TOKENIZER)/tokenizer.json
	$(CARGO) build --release --locked --target-dir target
	$(CARGO) bench $(BENCHES) --locked --features peers --no-run
	ulimit -n $$(ulimit -Hn) && unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - \
		$(CARGO) bench $(BENCHES) --frozen --features peers --quiet -- $(ARGS) \
		$(if $(TRACE),--trace '$(abspath $(TRACE))') $(if $(CHART),--chart '$(abspath $(CHART))')

$(DYNAMO)/installed:
	python3 -m venv $(DYNAMO)
	$(DYNAMO)/bin/pip install --quiet ai-dynamo-runtime==1.6.1
	touch $@

$(TOKENIZER)/tokenizer.json: | python
	$(PYTHON)/bin/hf download --quiet --local-dir $(TOKENIZER) HuggingFaceTB/SmolLM2-135M-Instruct \
		tokenizer.json tokenizer_config.json

python: $(PYTHON)/installed

# Of trl only the chat templates are used.
$(PYTHON)/installed: tests/python/requirements.txt
	python3 -m venv $(PYTHON)
	$(PYTHON)/bin/pip install --quiet -r $<
	$(PYTHON)/bin/pip install --quiet --no-deps trl==1.20.0
	touch $@

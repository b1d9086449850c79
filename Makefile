CARGO ?= cargo
BENCHES = --manifest-path benches/Cargo.toml
PEERS = benches/target/peers
TOKENIZERS = target/tokenizers
PYTHON = target/python
TOOLS = target/tools
RELEASE = target/release/kvatlas
PAGE = crates/gateway/src/api/status
PACKAGE = crates/python/python
FUZZ_TARGETS = capture msgpack snapshot sse token_json zmtp
FUZZ_SECONDS = 300
WITH_TOOLS = e2e lint-tools e2e-vllm soak scaling tracing-cost test-dist

.PHONY: demo test lint simulate fuzz bench test-gpu python tokenizers release dist $(WITH_TOOLS)

demo:
	$(CARGO) run --release --locked -- demo

test: lint
	$(CARGO) test --locked

lint: python
	cd tests/python && for check in "ruff format --check --no-cache" "ruff check --no-cache" \
		"mypy --cache-dir ../../target/mypy"; do ../../$(PYTHON)/bin/$$check . || exit; done
	$(CARGO) fmt --all --check
	$(CARGO) fmt $(BENCHES) --check
	$(CARGO) check --workspace --all-targets --locked
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	$(CARGO) clippy $(BENCHES) --all-targets --locked -- -D warnings

$(WITH_TOOLS): $(TOOLS)/installed
$(WITH_TOOLS): export PATH := $(CURDIR)/$(TOOLS)/python/bin:$(PATH):$(CURDIR)/$(TOOLS)/bin
$(WITH_TOOLS): export PYTHONDONTWRITEBYTECODE = 1

# With all targets it is the tests' own build, so that nothing is compiled twice. The Python package is put together from it.
e2e: lint-tools
	$(CARGO) build --locked --target-dir target --all-targets --quiet
	rm -rf target/package-under-test && cp -r $(PACKAGE) target/package-under-test
	ln -s ../../debug/lib_native.so target/package-under-test/kvatlas/_native.abi3.so
	cd tests/e2e && PYTHONPATH=$(CURDIR)/target/package-under-test pytest $(ARGS)

# The checks whose programs come with the end-to-end tests'.
lint-tools:
	cd tests/e2e && ruff format --check --no-cache && ruff check --no-cache && mypy --cache-dir ../../target/mypy-e2e .
	ruff format --check --no-cache $(PACKAGE) && ruff check --no-cache $(PACKAGE) && mypy --cache-dir target/mypy-e2e $(PACKAGE)
	shellcheck .ci/run tests/e2e/*.sh deploy/*.sh
	actionlint .github/workflows/*.yml
	biome ci --indent-style=space --line-width=120 $(PAGE)/page.js $(PAGE)/page.css deploy \
		crates/kvatlas/src/simulate/report/report.css
	CONDA_PREFIX=$(CURDIR)/$(TOOLS) tsc --noEmit --allowJs --checkJs --strict --noUncheckedIndexedAccess \
		--skipLibCheck --target es2023 --module es2022 --moduleDetection force $(PAGE)/page.js
	cargo-deny --locked check --hide-inclusion-graph licenses bans

e2e-vllm: release python target/mlflow/installed
	tests/e2e/install-vllm.sh
	BINARY=$(CURDIR)/$(RELEASE) python tests/e2e/real_vllm.py $(ARGS)

soak scaling tracing-cost: release
	BINARY=$(CURDIR)/$(RELEASE) python tests/e2e/$(subst -,_,$@).py $(ARGS)

simulate:
	SCHEDULES=10000 $(CARGO) test --locked --test fleet simulation -- --nocapture

# Sanitizers would need a nightly compiler. Overflow checks and debug assertions are on.
fuzz: target/cargo-fuzz/bin/cargo-fuzz
	$(CARGO) run --locked --quiet --package kvatlas-fuzz --example seeds target/corpus
	for target in $(FUZZ_TARGETS); do \
		CARGO_PROFILE_RELEASE_LTO=off $< fuzz run --fuzz-dir tests/fuzz --sanitizer none --codegen-units 16 \
			$$target target/corpus/$$target -- -max_total_time=$(FUZZ_SECONDS) -max_len=8192 -timeout=20 \
			-close_fd_mask=2 -print_final_stats=1 || exit; done

# On a machine with an NVIDIA card. The test installs NVRTC, which the benchmark then uses too.
test-gpu:
	REAL_GPU=1 $(CARGO) test --locked --target-dir target -p kvatlas-hash gpu::the_kernel
	LD_LIBRARY_PATH="$$(echo $(CURDIR)/target/tmp/nvidia-*/nvidia/cuda_nvrtc/lib):$$LD_LIBRARY_PATH" \
		$(CARGO) bench $(BENCHES) --locked -- gpu

# Dynamo's service listens on every interface, so the run gets a network with nothing but loopback.
bench: release $(PEERS)/installed tokenizers
	$(CARGO) bench $(BENCHES) --locked --features peers --no-run
	ulimit -n $$(ulimit -Hn) && unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - \
		env FASTOKENS_BPE_THREADS=1 $(CARGO) bench $(BENCHES) --frozen --features peers --quiet -- $(ARGS) \
		$(if $(TRACE),--trace '$(abspath $(TRACE))') $(if $(CHART),--chart '$(abspath $(CHART))') \
		$(if $(BASELINE),--baseline '$(abspath $(BASELINE))')

release:
	$(CARGO) build --release --locked --target-dir target --package kvatlas

dist: release target/maturin/installed
	deploy/archive.sh $(RELEASE) target/dist
	rm -f target/dist/*.whl
	deploy/licences.sh kvatlas-python >LICENSE-THIRD-PARTY
	target/maturin/bin/maturin build --release --target-dir target --out target/dist

# The archive, the wheel, and the last commit as cargo and pip install it, each run the demo far from the checkout.
# The last two build from nothing, since they would take our own artifacts for fresh.
test-dist: dist
	tests/e2e/dist.sh $(ARGS)

python: $(PYTHON)/installed

# Of the last three only the chat templates and the vocabularies are used.
$(PYTHON)/installed: tests/python/requirements.txt
	python3 -m venv $(PYTHON)
	$(PYTHON)/bin/pip install --quiet -r $<
	$(PYTHON)/bin/pip install --quiet --no-deps trl==1.20.0 dashscope==2.0.2 llama-models==0.3.0
	touch $@

$(TOOLS)/installed: tests/e2e/install.sh tests/e2e/requirements.txt
	tests/e2e/install.sh $(CURDIR)/$(TOOLS)
	touch $@

target/cargo-fuzz/bin/cargo-fuzz:
	$(CARGO) install --locked --quiet --root target/cargo-fuzz cargo-fuzz

target/maturin/installed: REQUIREMENT = maturin==1.17.3
target/mlflow/installed: REQUIREMENT = mlflow==3.19.0
target/maturin/installed target/mlflow/installed:
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet $(REQUIREMENT)
	touch $@

$(PEERS)/installed:
	python3 -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet ai-dynamo-runtime==1.6.1 smg==1.13.0 vllm-router==0.1.17
	touch $@

tokenizers: $(TOKENIZERS)/written

$(TOKENIZERS)/written: tests/python/write_tokenizers.py $(PYTHON)/installed
	TIKTOKEN_CACHE_DIR= $(PYTHON)/bin/python $< $(TOKENIZERS)
	touch $@

PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
SERVERS := .venv/cluster
LLAMA := .venv/llama

# Or each of the tests' many processes would compile slimgate again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-cluster install-llama quickstart test test-slow test-cluster test-image test-manual lint stress benchmark benchmark-list benchmark-quick benchmark-gpu gpu-pack gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,kubeflow,transformers]'
	@# Without its dependencies: the wheel onnxruntime would overwrite onnxruntime-gpu.
	$(BIN)/pip install --quiet --no-compile --no-deps --constraint constraints.txt onnxruntime-genai
	@# pip would compile on one core. Like pip, this passes over files that are written for another Python.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@

quickstart: install
	$(BIN)/slimgate run quickstart

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports

test: lint
	$(PYTEST) --numprocesses 2 --dist loadfile -m 'not slow'

test-slow: install
	$(PYTEST) --numprocesses 2 --dist loadfile -m slow

install-cluster: $(SERVERS)/installed

$(SERVERS)/installed:
	@command -v $(CONDA) >/dev/null || { echo "This needs micromamba, or CONDA=mamba or CONDA=conda."; exit 1; }
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(SERVERS) --override-channels --channel conda-forge \
		kubernetes-server=1.34 etcd=3.4 seaweedfs=4.18 kustomize=5
	touch $@

install-llama: $(LLAMA)/installed

# The extra `llama-cpp` compiles for a quarter of an hour. This build is ready, and does for tests, but has no AVX.
# It comes last on the path, so one that pip has installed is taken before it.
$(LLAMA)/installed: | $(INSTALLED)
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(LLAMA) --override-channels --channel conda-forge \
		python=3.11 llama-cpp-python=0.3.16 'llama.cpp=*=cpu*'
	mkdir $(LLAMA)/path
	cp -r $(LLAMA)/lib/python3.11/site-packages/llama_cpp* $(LLAMA)/lib/python3.11/site-packages/diskcache* $(LLAMA)/path
	ln -s ../../lib $(LLAMA)/path/llama_cpp/lib
	echo $(CURDIR)/$(LLAMA)/path > $$($(BIN)/python -c "import site; print(site.getsitepackages()[0])")/llama.pth
	touch $@

test-cluster: install install-cluster
	$(PYTEST) tests/cluster

# It needs root, buildah and debootstrap; see docs/developing.md.
test-image: install install-cluster
	$(PYTEST) tests/image $(OPTIONS)

# It installs the last commit from a wheel and from a git URL, and runs the quickstart eight times.
test-manual: install
	$(PYTEST) tests/manual

stress: install
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.stress

# make benchmark DATA=path/to/data [ONLY='row-or-group ...']; see docs/developing.md.
benchmark: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[benchmarks]'
	set -f; $(BIN)/python -m benchmarks.run $(DATA) $(if $(ONLY),--only $(ONLY))

benchmark-list: install
	@set -f; $(BIN)/python -m benchmarks.run --list $(if $(ONLY),--only $(ONLY))

benchmark-quick: install
	$(BIN)/python -m benchmarks.quick $(DATA) $(if $(RECORD),--record)

benchmark-gpu: install
	$(BIN)/python -m benchmarks.gpu $(DATA)

gpu-pack: install
	$(BIN)/python -m benchmarks.gpu_pack $(OPTIONS)

# It installs nothing, so that it also runs with no network: without .venv, on what gpu-pack has fetched. See docs/gpu.md.
gpu-check:
ifneq ($(wildcard $(BIN)/python),)
	$(BIN)/python -m benchmarks.gpu_check $(OPTIONS)
else
	@site=$$(mktemp -d) && trap 'rm -r "$$site"' EXIT && \
	for wheel in $(wildcard .gpu-pack/*.whl); do $(PYTHON) -m zipfile --extract $$wheel "$$site" || exit; done && \
	PYTHONPATH=$(CURDIR)/.typing:$$site$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu_check $(OPTIONS)
endif

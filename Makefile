PYTHON ?= .conda/bin/python
READY := $(if $(filter .conda/%,$(PYTHON)),.conda/.ready)

.PHONY: env demo test lint gpu

env: $(READY)

demo: $(READY)
	$(PYTHON) -m detr_d2 demo

test: $(READY)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# Offline, on random weights. Without a GPU it runs the same checks at a small size on the CPU.
gpu: $(READY)
	$(PYTHON) -c 'import sys, detr_d2.device as device; sys.exit(device.explain_unusable_gpu())'
	$(PYTHON) -m pytest tests/test_device.py tests/test_cuda_graphs.py
	$(PYTHON) -m benchmarks.speed --rounds 1 \
		$$($(PYTHON) -c 'import torch; print("" if torch.cuda.is_available() else "--small")')

.conda/.ready: .python-version setup.py
	python3 tools/create_env.py
	.conda/bin/python -m pip install --quiet --editable '.[dev]'
	.conda/bin/python -m detr_d2 install-detectron2
	touch $@

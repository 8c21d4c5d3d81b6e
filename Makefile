PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

# The tests start hundreds of processes, and each would otherwise compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test docs constraints lint bench overload sweep figures fuzz soak arm image

demo: .venv/.train  ## Train on simulated chips, start a node, and stream to it
	$(BIN)/chipnode demo

test: .venv/.test  ## Run all tests; real-data tests run only if CHIPNODE_DATA is set
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 4 --dist loadfile

docs: .venv/.test  ## Generate the reference pages from the code
	$(BIN)/python -m scripts.generate_references

constraints: .venv/pyvenv.cfg  ## Pin the latest release of every library
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --python-version $(PYTHON_VERSION) --python-platform linux \
		--upgrade --quiet --no-annotate --custom-compile-command "make constraints" --output-file constraints.txt

lint: .venv/.lint .venv/.test  ## Check style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench .venv/.test build/yolo26n.onnx  ## Measure speed against the baselines, over five runs; needs CHIPNODE_DATA
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.speed_cameras

sweep: .venv/.test  ## Measure the speed of every feature through each interface, on simulated chips and frames
	$(BIN)/python -m benchmarks.sweep

overload: .venv/.test  ## Measure latency against load
	$(BIN)/python -m benchmarks.overload

figures: .venv/.test  ## Measure accuracy and rejection on real data; needs CHIPNODE_DATA
	$(BIN)/python -m benchmarks.radar
	$(BIN)/python -m benchmarks.thermal
	$(BIN)/python -m benchmarks.error_limits
	$(BIN)/python -m benchmarks.tracks
	$(BIN)/python -m benchmarks.adaptation
	$(BIN)/python -m benchmarks.artifacts
	$(BIN)/python -m benchmarks.detection
	$(BIN)/python -m benchmarks.track_labels
	$(BIN)/python -m benchmarks.alerts

fuzz: .venv/.test  ## Run the readers' property tests unseeded, with many more examples
	$(BIN)/pytest tests/chipnode/test_fuzz.py --hypothesis-profile long --timeout 0

soak: .venv/.test  ## Run a ten-minute soak test of two nodes, and one of a camera site; needs mediamtx, ffmpeg and Mosquitto
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.soak_camera

arm: .venv/.test  ## Test the aarch64 kit under qemu-user; needs root, CHIPNODE_DATA and Debian's tools
	PATH="$(abspath $(BIN)):$$PATH" deploy/check-arm.sh

image: .venv/.test  ## Run the Dockerfile's steps in a minimal Debian root; needs root
	PATH="$(abspath $(BIN)):$$PATH" deploy/check-image.sh

# The speed baseline. Its weights are random, which does not affect its time. Ultralytics is no dependency of chipnode.
build/yolo26n.onnx: | .venv/pyvenv.cfg
	$(PYTHON) -m venv --clear build/ultralytics
	build/ultralytics/bin/python -m pip install --quiet ultralytics onnx onnxruntime onnxslim
	cd build && YOLO_OFFLINE=1 ultralytics/bin/python -I -c \
		'from ultralytics import YOLO; YOLO("yolo26n.yaml").export(format="onnx", imgsz=(256, 320))'

# The check runs the interpreter, because a pyenv shim is on PATH even if its version is not installed.
.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -V 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." || { \
		echo "Python $(PYTHON_VERSION) not found as $(PYTHON): run 'uv python install $(PYTHON_VERSION)'" \
			"or 'pyenv install $(PYTHON_VERSION)', or set PYTHON to its path." >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/.%: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

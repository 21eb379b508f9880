PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
EDITABLE := --config-settings editable_mode=strict --editable
SOURCES := toolkit exporters calibration models reports
FILES := $(sort $(shell find $(SOURCES) -type f -not -path '*/__pycache__/*'))

# The device toolchains are published for x86-64 Linux alone; elsewhere their tests are skipped.
ifeq ($(shell uname -sm),Linux x86_64)
EXTRAS := dev,text,ethos-u,micro,qnn
else
EXTRAS := dev,text
endif

.PHONY: demo test lint install

demo: install
	$(BIN)/edge8 demo --out out

test: install $(VENV)/extras
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

lint: install $(VENV)/extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --package edge8

# mypy and editors follow the mapped folders only through a strict editable install. That is a
# tree of links, so it is made again whenever a file is added or removed.
install: $(BIN)/python
	@echo $(FILES) | cat - pyproject.toml constraints.txt | cmp -s - $(VENV)/installed || { \
		echo "Installing edge8 into $(VENV)" && $(PIP) $(EDITABLE) . && \
		echo $(FILES) | cat - pyproject.toml constraints.txt > $(VENV)/installed; }

$(VENV)/extras: pyproject.toml constraints.txt | install
	$(PIP) $(EDITABLE) '.[$(EXTRAS)]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip

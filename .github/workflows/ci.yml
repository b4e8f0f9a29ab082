name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  everything:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  oldest-and-newest:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        include:
          - { python: "3.10", numpy: "numpy==2.0.*" }
          - { python: "3.13", numpy: "numpy" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make .venv/dev.installed
      - run: .venv/bin/python -m pip install "${{ matrix.numpy }}"
      - run: make test

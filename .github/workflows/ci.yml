name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install the CPU build of PyTorch
        run: |
          python3 -m venv .venv
          .venv/bin/pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - run: bash .ci/run

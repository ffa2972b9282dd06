name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - name: Build the wheels and the sdist
        shell: bash -el {0} # micromamba is set up in the login shell
        run: release/build
      - name: Check that the tag names this version
        run: ls "dist/torch_qgemm-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  check:
    needs: build
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        include:
          - { python: "3.10", torch: "torch==2.10.0" }
          - { python: "3.11", torch: "torch" }
          - { python: "3.12", torch: "torch==2.10.0" }
          - { python: "3.13", torch: "torch" }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Install this Python's wheel
        env:
          PYTHON: ${{ matrix.python }}
          TORCH: ${{ matrix.torch }}
        run: pip install --no-cache-dir "$TORCH" dist/*-"cp${PYTHON/./}"-*.whl
      - run: python release/check.py

name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

env:
  PYTHON: python
  # A runner's disk holds only one CUDA build of torch, which is the stand-in's.
  UV_TORCH_BACKEND: cpu

# GitHub sets CI, so a test that lacks a tool fails, where otherwise it skips.
jobs:
  make:
    name: ${{ matrix.targets }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04]
        targets:
          - lint docs workflows
          - demo fuzz FUZZ_RUNS=100000
          - test-all
          - neighbours
          - nvcc cuda mutants
          - sanitize
          - matrix TORCH=2.4
          - matrix TORCH=2.16
          - matrix TORCH=2.14t
        include:
          - runner: ubuntu-24.04-arm
            targets: demo test
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - name: Make room for torch's CUDA build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install the compilers
        run: sudo apt-get update && sudo apt-get install -y g++ clang libclang-rt-dev doctest-dev doxygen
      - run: python -m pip install uv
      - run: make ${{ matrix.targets }}

  from-linux:
    name: ${{ matrix.target }}
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [other-systems, frozen]
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - name: Install wine and the cross compilers
        if: matrix.target == 'other-systems'
        run: >
          apt-get update && apt-get install -y --no-install-recommends
          wine wine64 g++-mingw-w64-x86-64-posix clang clang-19 lld-19 llvm-19
      - run: python -m pip install uv
      - run: make ${{ matrix.target }}

  # Each test starts an interpreter here, so the folders are spread over jobs.
  native:
    name: ${{ matrix.tests }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-2025, macos-15]
        tests: [tests/table tests/checker, tests/conversions, tests/operators]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Put MSVC on the path, for Inductor
        if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - run: python -m pip install -r requirements/test.txt torch==2.13.0 numpy setuptools
      - name: Install, which must compile the library
        run: |
          python -m pip install -v --editable .
          python -m torch_dlpack_ext status
      - run: python -m torch_dlpack_ext check
      - name: Compile and call a typed kernel, in C++17
        if: matrix.tests == 'tests/conversions'
        run: |
          cmake -S examples/typed -B build/typed -GNinja -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$(which python)"
          cmake --build build/typed
          cd build/typed
          python -c "import torch, rmsnorm; assert rmsnorm.rmsnorm(torch.full((2,), 3.0), torch.ones(2), 0).tolist() == [1, 1]"
        env:
          CXX: ${{ runner.os == 'Windows' && 'cl' || 'c++' }}
      - run: python -m pytest -q -rs -n auto -m "not once and not slow" ${{ matrix.tests }}

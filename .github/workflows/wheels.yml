name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # One job for each library, since a runner's disk holds only one CUDA build of torch.
  library:
    runs-on: ${{ matrix.arch == 'aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    container: quay.io/pypa/manylinux_2_28_${{ matrix.arch }}
    timeout-minutes: 30
    strategy:
      matrix:
        arch: [x86_64, aarch64]
        python: [cp311, cp312, cp313]
        # PyPI's torch 2.9 for Arm has no CUDA, so servers there take the cu130 build.
        torch: [2.9.0, 2.9.1, 2.9.0+cu130, 2.9.1+cu130, 2.13.0, 2.14.0, 2.14.1, 2.15.0, 2.16.0]
    env:
      PYTHON: /opt/python/${{ matrix.python }}-${{ matrix.python }}/bin/python
    steps:
      - uses: actions/checkout@v5
      - run: make wheel-library TORCH=${{ matrix.torch }}
      - uses: actions/upload-artifact@v7
        with:
          name: library-${{ matrix.arch }}-${{ matrix.python }}-${{ matrix.torch }}
          path: build/libraries/*.so
          if-no-files-found: error

  wheel:
    needs: library
    runs-on: ${{ matrix.arch == 'aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    container: quay.io/pypa/manylinux_2_28_${{ matrix.arch }}
    timeout-minutes: 30
    strategy:
      matrix:
        arch: [x86_64, aarch64]
    env:
      PYTHON: /opt/python/cp312-cp312/bin/python
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v8
        with:
          pattern: library-${{ matrix.arch }}-*
          merge-multiple: true
          path: build/libraries
      - run: make wheel FOR=build/libraries
      - run: make .envs/torch-2.14.1/ready try-wheel FOR=.envs/torch-2.14.1/bin/python
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.arch }}
          path: dist/*.whl
          if-no-files-found: error

  native-library:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-2025, macos-15]
        python: ["3.11", "3.12", "3.13"]
        torch: [2.9.0, 2.9.1, 2.13.0, 2.14.0, 2.14.1, 2.15.0, 2.16.0]
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install torch==${{ matrix.torch }} numpy setuptools
      - run: python -m _torch_dlpack_ext.compile build/libraries
      - uses: actions/upload-artifact@v7
        with:
          name: library-${{ matrix.runner }}-${{ matrix.python }}-${{ matrix.torch }}
          path: build/libraries/*torch2*
          if-no-files-found: error

  native-wheel:
    needs: native-library
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-2025, macos-15]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v8
        with:
          pattern: library-${{ matrix.runner }}-*
          merge-multiple: true
          path: build/libraries
      - name: Tag the wheel for Arm, since this Python is universal
        if: runner.os == 'macOS'
        run: echo _PYTHON_HOST_PLATFORM=macosx-14.0-arm64 >> "$GITHUB_ENV"
      - run: python -m pip install -r requirements/release.txt
      - run: python -m tools.release build build/libraries
      - name: Try the wheel, outside the checkout and with no build
        env:
          TORCH_DLPACK_EXT_NO_BUILD: "1"
        run: |
          python -m pip install torch==2.14.1 numpy dist/*.whl
          cd "$RUNNER_TEMP"
          python -m torch_dlpack_ext status
          python -m torch_dlpack_ext check
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.runner }}
          path: dist/*.whl
          if-no-files-found: error

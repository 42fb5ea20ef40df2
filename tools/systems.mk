# Windows, macOS and frozen apps, from Linux; see docs/releasing.md. The Makefile includes this file.
FROZEN_PYTHON := $(CURDIR)/.envs/frozen/bin/python
# These tests have no use for tests/conftest.py, which attaches this machine's library.
APART := -m pytest -v --noconftest

.PHONY: other-systems windows-sources windows-loader macos frozen

other-systems: windows-sources windows-loader macos

windows-sources: .envs/windows/ready
	$(BIN)/python -m tools.systems.windows

windows-loader: .envs/windows/ready
	$(BIN)/python $(APART) tests/systems/test_wine.py

macos: .envs/macos/ready
	$(BIN)/python -m tools.systems.macos

.envs/windows/ready .envs/macos/ready: .envs/%/ready: tools/systems/environments.py | .venv/ready
	$(BIN)/python -m tools.systems.environments $*
	touch $@

# Installed as a user would, since PyInstaller does not follow an editable install.
frozen: .envs/frozen/ready
	TORCH_DLPACK_EXT_NO_BUILD=1 $(FROZEN_PYTHON) -m pip install --quiet --no-deps --force-reinstall .
	$(FROZEN_PYTHON) $(APART) tests/systems/test_frozen.py

.envs/frozen/ready: requirements/frozen.txt
	test -x $(FROZEN_PYTHON) || $(PYTHON) -m venv .envs/frozen
	$(call CPU_TORCH,$(FROZEN_PYTHON),$<)
	$(FROZEN_PYTHON) -m pip install --quiet -r $<
	touch $@

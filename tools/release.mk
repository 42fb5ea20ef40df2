# Arm, wheels and the workflows' linter; see docs/releasing.md. The Makefile includes this file.
RELEASE := $(CURDIR)/.envs/release
FOR ?= $(BIN)/python
FOR_ENVIRONMENT = $(if $(filter $(BIN)/python,$(subst :, ,$(FOR))),.venv/ready)

.PHONY: arm wheel wheel-library try-wheel workflows

arm: .venv/ready
	$(BIN)/python -m tools.arm

# FOR=python1:python2 names the interpreters, each with its torch, or folders of libraries.
wheel: .envs/release/ready $(FOR_ENVIRONMENT)
	$(RELEASE)/bin/python -m tools.release build "$$FOR"

try-wheel: .envs/release/ready $(FOR_ENVIRONMENT)
	$(RELEASE)/bin/python -m tools.release try "$$FOR"

wheel try-wheel: export FOR := $(FOR)

# TORCH=2.9.1 takes PyPI's build, and TORCH=2.9.1+cu130 one from PyTorch's own index.
wheel-library: .envs/torch-$(TORCH)/ready
	$(<D)/bin/python -m _torch_dlpack_ext.compile build/libraries

workflows: .envs/actionlint/bin/actionlint
	$< .github/workflows/*.yml

.envs/release/ready: requirements/release.txt
	$(PYTHON) -m venv .envs/release
	$(RELEASE)/bin/python -m pip install --quiet -r $<
	touch $@

.envs/torch-%/ready: .envs/release/ready requirements/test.txt
	$(if $*,,$(error name a release of torch, as in TORCH=2.9.1))
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(RELEASE)/bin/uv pip install --quiet --python $(@D)/bin/python -r requirements/test.txt \
	  torch==$* numpy setuptools $(addprefix --torch-backend=,$(word 2,$(subst +, ,$*)))
	touch $@

.envs/actionlint/bin/actionlint:
	micromamba create -qy -p $(CURDIR)/.envs/actionlint -c conda-forge actionlint

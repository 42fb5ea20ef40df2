"""uv builds in an environment of its own, unless it is told of torch in one of two ways."""

import re
import sys
import zipfile

import pytest
import torch

from support import run
from tools import cxx

pytestmark = pytest.mark.once
MANUAL = (cxx.ROOT / "docs/install.md").read_text()


def uv(installation, *arguments, **options):
    installation.python("-m", "uv", *arguments, PYTHONPATH=None, **options)


def wheel_that_points_to(site, folder):
    """A torch that uv can resolve and install at once, and whose files are the real ones."""
    version = torch.__version__.partition("+")[0]
    path, about = folder / f"torch-{version}-py3-none-any.whl", f"torch-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("torch.pth", f"{site}\n")
        metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        wheel.writestr(f"{about}/METADATA", metadata)
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
    return path


@pytest.mark.slow
def test_the_manuals_command_after_a_plain_install(fresh, installation):
    """The plain install leaves a wheel without a library in uv's cache."""
    install = ["pip", "install", "--no-deps", "--python", fresh.python, installation.git_url()]
    uv(installation, *install)
    assert "the installer kept torch out of sight" in fresh.status(check=False)["reason"]
    (options,) = re.findall(r"^uv pip install (.*) \.$", MANUAL, re.M)
    uv(installation, *install, *options.split())
    fresh.assert_compiled_during_install()


@pytest.mark.slow
def test_the_manuals_project_that_matches_the_runtime(fresh, installation, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (settings,) = re.findall(r"```toml\n(.*?)```", MANUAL, re.S)
    requirements = [
        f"torch @ {wheel_that_points_to(fresh.site, tmp_path).as_uri()}",
        f"torch-dlpack-ext @ {installation.git_url()}",
    ]
    (project / "pyproject.toml").write_text(
        f'[project]\nname = "server"\nversion = "1"\ndependencies = {requirements}\n{settings}'
    )
    uv(installation, "sync", "--python", sys.executable, cwd=project)
    code = "import torch; print(type(torch.Tensor.__c_dlpack_exchange_api__))"
    changes = installation.variables | {"PYTHONPATH": None}
    assert run(project / ".venv/bin/python", "-c", code, **changes).stdout == "<class 'int'>\n"
    assert (installation.compilations, installation.cache.exists()) == (1, False)

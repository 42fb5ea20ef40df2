"""The manual's examples run, its C++ comes from the example files, and its links lead somewhere."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from support import run
from tools import cxx

pytestmark = pytest.mark.once
PAGES = [cxx.ROOT / "README.md", *sorted(cxx.ROOT.glob("docs/*.md"))]
TUTORIAL = cxx.ROOT / "docs/tutorial.md"


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name} {index}")
        for page in PAGES
        if page != TUTORIAL
        for index, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


def squeezed(text):
    return " ".join(text.split())


@pytest.mark.parametrize("code", blocks("python"))
def test_python_runs(code):
    names = {"__name__": "example"}
    exec(code, names)
    for name, function in names.items():
        if name.startswith("test_"):
            function()


@pytest.mark.parametrize("code", blocks("sh"))
def test_commands(code):
    """Runs ours. The make targets and the installs have CI steps and tests of their own."""
    for line in code.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            run(sys.executable, *arguments)
        elif program == "make":
            run("make", "--dry-run", *arguments, cwd=cxx.ROOT)
        elif program != "uv":
            assert [program, *arguments] == ["pip", "install", "."]


@pytest.mark.parametrize("code", blocks("cpp"))
def test_cpp_is_from_an_example(code):
    examples = cxx.ROOT.glob("examples/*/*.c[pu]*")
    assert any(squeezed(code) in squeezed(path.read_text()) for path in examples)


def test_the_tutorial_as_written(tmp_path):
    steps = re.findall(
        r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", TUTORIAL.read_text(), re.S
    )
    path, output = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", None
    for name, language, text in steps:
        if name:
            (tmp_path / name).write_text(text)
        elif language == "sh":
            output = run("bash", "-ec", text, cwd=tmp_path, PATH=path, PYTHONPATH=None).stdout
        else:
            assert (language, text) == ("text", output)
    assert "learnt" in output


def test_links():
    pattern = r"\]\(([^)#:]*)#?([^):]*)\)"
    links = [(page, *link) for page in PAGES for link in re.findall(pattern, page.read_text())]
    assert len(links) > len(PAGES)
    for page, path, anchor in links:
        headings = re.findall(r"^#+ (.*)", (page.parent / (path or page)).read_text(), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings
        ]

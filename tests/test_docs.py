"""The manual's examples run, its C++ comes from the example files, and its links lead somewhere."""

import importlib.metadata
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

import torch_dlpack_ext
from support import run
from tools import cxx

pytestmark = pytest.mark.once
PAGES = sorted([*cxx.ROOT.glob("*.md"), *cxx.ROOT.glob("docs/*.md")])
TUTORIALS = sorted(cxx.ROOT.glob("docs/tutorial*.md"))


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name} {index}")
        for page in PAGES
        if page not in TUTORIALS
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
            assert [program, *arguments] == ["pip", "install", ".", "numpy"]


@pytest.mark.parametrize("code", blocks("cpp"))
def test_cpp_is_from_an_example(code):
    examples = cxx.ROOT.glob("examples/*/*.c[pu]*")
    assert any(squeezed(code) in squeezed(path.read_text()) for path in examples)


def without_times(output):
    return re.sub(r" *\d+\.\d+", " <time>", output)


@pytest.mark.parametrize(
    "page",
    [pytest.param(it, marks=[pytest.mark.slow] * ("cpp" in it.name)) for it in TUTORIALS],
    ids=lambda page: page.name,
)
def test_a_tutorial_as_written(page, tmp_path):
    steps = re.findall(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", page.read_text(), re.S)
    assert steps[-1][1] == "text"
    path, output = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", None
    for name, language, text in steps:
        if name:
            (tmp_path / name).write_text(text)
        elif language == "sh":
            output = run("bash", "-ec", text, cwd=tmp_path, PATH=path, PYTHONPATH=None).stdout
        else:
            assert (language, without_times(text)) == ("text", without_times(output))


def test_one_sentence_describes_the_package():
    summary = importlib.metadata.metadata("torch-dlpack-ext")["Summary"]
    opening = (cxx.ROOT / "README.md").read_text().split("\n\n")[1]
    first_words = torch_dlpack_ext.__doc__.partition(".")[0]
    assert opening.startswith(first_words) and summary.startswith(first_words)


def test_links():
    pattern = r"\]\(([^)#:]*)#?([^):]*)\)"
    links = [(page, *link) for page in PAGES for link in re.findall(pattern, page.read_text())]
    assert len(links) > len(PAGES)
    for page, path, anchor in links:
        headings = re.findall(r"^#+ (.*)", (page.parent / (path or page)).read_text(), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings
        ]

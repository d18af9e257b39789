"""The examples in the docs run, their commands parse, and their links lead somewhere.

A block that needs something that the tests lack has `<!-- needs: ... -->` on the line before it.
"""

import re
import shlex
from pathlib import Path

import pytest

from qiln.cli import parse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- needs: .*? -->\n)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(code, not needs) for needs, kind, code in found if kind == language]


def commands(code):
    for line in code.replace("\\\n", " ").splitlines():
        if match := re.match(r"(?:.*\| *|\$ |(?:\w+=\S+ )+)?qiln (.*)", line):
            yield shlex.split(re.split(r" [<>|&]", match[1])[0], comments=True)


def pages_with(language):
    chosen = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pages_with("python")
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code, runnable in blocks(page, "python"):
        compiled = compile(code, page.name, "exec")
        if runnable:
            exec(compiled, namespace)


@pages_with("sh")
def test_commands_parse(page):
    for code, _ in blocks(page, "sh"):
        for words in commands(code):
            if "--help" not in words:
                assert parse(words).command == words[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose):
        assert (page.parent / target).exists(), target

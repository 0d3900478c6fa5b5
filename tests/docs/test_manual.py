"""The README and the general pages, as a reader would follow them."""

import re
import shlex

import pytest

from tests.support import ROOT, cli, python, snippets


@pytest.mark.parametrize("page", ["README.md", "docs/cli.md", "docs/python.md"])
def test_commands_and_snippets_run(page, tmp_path, monkeypatch):
    (tmp_path / "models").symlink_to(ROOT / "models")
    monkeypatch.chdir(tmp_path)
    lines = [line for snippet in snippets(page, "sh") for line in snippet.splitlines()]
    scripts = snippets(page, "python")
    assert lines or scripts
    for line in lines:
        program, *arguments = shlex.split(line, comments=True)
        if program == "opwright":
            done = cli(*arguments)
            assert (done.returncode, done.stderr) == (int("refuses" in line), ""), line
    for script in scripts:
        done = python(script)
        assert (done.returncode, done.stderr) == (0, "")


def test_every_link_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert len(links) > 20
    assert [link for link in links if not link.exists()] == []

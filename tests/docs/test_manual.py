"""The README and the general pages, as a reader would follow them."""

import re
import shlex

import onnxruntime
import pytest

from tests.support import CASES, ROOT, cli, python, snippets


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


def test_the_quoted_messages_are_onnxruntimes():
    messages = ""
    for model in CASES.glob("*/*/model.onnx"):
        try:
            onnxruntime.InferenceSession(model)
        except Exception as error:
            messages += str(error)
    rows = [
        line.split("|")[1]
        for line in (ROOT / "docs/errors.md").read_text().splitlines()
        if "|" in line
    ]
    quotes = [quote for row in rows for quote in re.findall("`(.*?)`", row)]
    assert len(quotes) > 10
    assert [quote for quote in quotes if quote not in messages] == []


def test_every_link_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert len(links) > 20
    assert [link for link in links if not link.exists()] == []

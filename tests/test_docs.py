"""The README shows what the commands really print, and the manual's links lead somewhere."""

import re
import shlex

import pytest

from harness import ROOT, WARM, call

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def shown(command):
    """The arguments of the README's example of a command, and the lines that it shows of the output."""
    typed, output = re.search(rf"\$ ddp-lab ({command} .*)\n([^$]*?)```", PAGES[0].read_text()).groups()
    return shlex.split(typed), [line for line in output.splitlines() if line != "..."]


def test_the_example_of_diagnose(monkeypatch):
    monkeypatch.chdir(ROOT)
    arguments, lines = shown("diagnose")
    code, output = call(*arguments)
    assert code == 1 and lines and set(lines) <= set(output.splitlines())


def test_the_example_of_verify(lab, monkeypatch):
    monkeypatch.chdir(ROOT)
    (command, *arguments), lines = shown("verify")
    outcome = lab(command, *WARM, *arguments)
    assert outcome.code == 1 and lines and set(lines) <= set(outcome.output.splitlines())


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_its_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)

"""Every link in the Markdown pages leads somewhere, and every page of the manual can be found."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1].resolve()
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", *MANUAL, *sorted(ROOT.glob("hack/**/*.md"))]


def prose(page):
    """Without code blocks, in which a comment looks like a heading."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub derives them from headings. A repeated heading gets a number."""
    names = [
        re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        for heading in re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    ]
    earlier = (names[:position].count(name) for position, name in enumerate(names))
    return {f"{name}-{count}" if count else name for name, count in zip(names, earlier, strict=True)}


def links(page):
    return [link for link in re.findall(r"\]\(([^)]*)\)", prose(page)) if not re.match("https?://", link)]


def broken_links(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    return [link for link in links(page) if not leads_somewhere(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_leads_somewhere(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A pod's `top`\n## Twice\n## Twice\n```sh\n# comment\n```\n"
        "[a](#a-pods-top) [b](page.md#twice-1) [c](gone.md) [d](#comment) [e](page.md#twice-2)\n"
    )
    assert broken_links(page) == ["gone.md", "#comment", "page.md#twice-2"]


def test_the_readmes_tables_list_every_page_of_the_manual():
    listed = re.findall(r"^\| \[[^]]+\]\((docs/[^)]+)\) \|", prose(ROOT / "README.md"), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == MANUAL


def test_every_page_that_the_code_or_the_chart_names_exists():
    patterns = ["plugin/**/*.py", "hack/**/*.py", "deploy/**/*.yaml", "deploy/**/*.txt"]
    named = {
        page
        for pattern in patterns
        for path in ROOT.glob(pattern)
        for page in re.findall(r"\bdocs/[\w-]+\.md", path.read_text())
    }
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_messages_that_explain_a_wait_are_the_products():
    table = prose(ROOT / "docs/requests.md").partition("| The message begins |")[2]
    quoted = re.findall(r"`((?:waiting|can never) [^`]+)`", table)
    source = "".join(path.read_text() for path in ROOT.glob("plugin/nearfit/**/*.py"))
    assert quoted and [message for message in quoted if f'"{message}' not in source] == []

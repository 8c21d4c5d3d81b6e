"""The manual's generated pages are current, and its links resolve."""

import re

import pytest

from scripts.generate_references import REFERENCE_DIRECTORY, render_pages

DOCS_DIRECTORY = REFERENCE_DIRECTORY.parent
PAGES = sorted([*DOCS_DIRECTORY.rglob("*.md"), *DOCS_DIRECTORY.parent.glob("*.md")])


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def list_links(page):
    """Return the target file and the anchor of each relative link in `page`."""
    links = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_generated_references_are_current():
    for file_name, markdown in render_pages().items():
        assert (REFERENCE_DIRECTORY / file_name).read_text(encoding="utf-8") == markdown, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(DOCS_DIRECTORY.parent)))
def test_links_resolve(page):
    broken_links = [
        f"{target.name}#{anchor}"
        for target, anchor in list_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert broken_links == []


def test_index_lists_every_page():
    linked_pages = {target for target, _ in list_links(DOCS_DIRECTORY / "README.md")}
    assert set(DOCS_DIRECTORY.glob("*/*.md")) - linked_pages == set()

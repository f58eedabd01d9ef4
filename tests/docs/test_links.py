"""Every relative link, anchor and source path in the manual resolves."""

import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
SOURCE_DIRECTORY = REPOSITORY / "src" / "hotseat"
MANUAL_PAGES = sorted((REPOSITORY / "docs").glob("*.md"))
ALL_PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *MANUAL_PAGES]

for_each_page = pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_relative_links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", read_prose(page)) if "://" not in link]


def is_link_valid(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


@for_each_page
def test_relative_links_and_anchors_resolve(page):
    assert [link for link in list_relative_links(page) if not is_link_valid(page, link)] == []


@for_each_page
def test_source_paths_and_benchmarks_exist(page):
    paths = re.findall(r"`(\w[\w/]*(?:\.py|/))`", read_prose(page))
    benchmark_names = re.findall(r"python -m benchmarks[. ]([a-z_]+)", page.read_text(encoding="utf-8"))
    paths += [f"benchmarks/{name}.py" for name in benchmark_names]
    roots = (REPOSITORY, SOURCE_DIRECTORY, SOURCE_DIRECTORY / "core")
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_readme_links_to_every_page():
    linked_paths = {REPOSITORY / link for link in list_relative_links(REPOSITORY / "README.md")}
    assert set(MANUAL_PAGES) - linked_paths == set()

"""docs/troubleshooting.md quotes the source's current messages, and lists every HTTP error code."""

import ast
import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PAGE_TEXT = (REPOSITORY / "docs" / "troubleshooting.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def source_nodes():
    paths = (REPOSITORY / "src" / "hotseat").rglob("*.py")
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]


def list_strings(nodes):
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def test_quoted_messages_occur_in_the_source(source_nodes):
    source_text = "\n".join(list_strings(source_nodes))
    first_cells = re.findall(r"^\| (`.*?`) \|", PAGE_TEXT, re.MULTILINE)
    messages = [message for cell in first_cells for message in re.findall(r"`(.+?)`", cell)]
    fragments = [fragment.strip() for message in messages for fragment in message.split("…")]
    assert fragments
    assert [fragment for fragment in fragments if fragment not in source_text] == []


def test_http_error_codes_match_the_source(source_nodes):
    expected_codes = set()
    for node in source_nodes:
        match node:
            case ast.Call(func=ast.Name(id="HttpError"), args=[_, _, ast.Constant(value=str(code))]):
                expected_codes.add(code)
            case ast.AnnAssign(target=ast.Name(id="_STATUS_AND_CODE"), value=mapping):
                expected_codes.update(list_strings(ast.walk(mapping)))
    assert set(re.findall(r"^\| [^`|]+ \| `(\w+)` \|", PAGE_TEXT, re.MULTILINE)) == expected_codes

import re
from pathlib import Path

import pytest

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
DOCS_TEXT = "".join(
    (DOCS_DIRECTORY / name).read_text(encoding="utf-8") for name in ("configuration.md", "migrating-from-llama-cpp.md")
)
EXAMPLES = re.findall(r"```(yaml|ini)\n(.*?)```", DOCS_TEXT, re.DOTALL)


@pytest.mark.parametrize(("extension", "text"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_documented_examples_load_without_warnings(load_config, extension, text):
    config = load_config(text, f"example.{extension}")
    assert config.models
    assert config.warnings == ()

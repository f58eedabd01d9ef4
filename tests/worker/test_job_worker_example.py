import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "job_worker.py"


@pytest.mark.timeout(600)
def test_job_worker_generates_and_classifies_text_with_real_models():
    example = runpy.run_path(str(EXAMPLE))
    for name in [*example["GENERATOR_MODELS"], example["CLASSIFIER_MODEL"]]:
        try:
            example["download_model"](name)
        except OSError as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")
    process = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert 5 <= int(re.search(r"cancelled: True, after (\d+) tokens", process.stdout)[1]) < 50
    for name in example["GENERATOR_MODELS"]:
        results = [line.split(": ", 2)[1:] for line in process.stdout.splitlines() if line.startswith(f"{name}: ")]
        assert len(results) == len(example["PROMPTS"])
        for prompt in example["PROMPTS"]:
            [(label, text)] = [result for result in results if prompt in result[1]]
            assert len(text) > len(prompt) + 10
            if "worst" in prompt:
                assert label == "NEGATIVE"

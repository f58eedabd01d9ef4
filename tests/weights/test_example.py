import logging
import runpy
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")


@pytest.mark.timeout(600)
def test_three_real_models_swap_and_give_identical_outputs(capsys, caplog):
    from huggingface_hub import hf_hub_download

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "three_models.py"))
    for _, repository in example["MODELS"].values():
        try:
            hf_hub_download(repository, "model.safetensors")
        except OSError as error:
            pytest.skip(f"{repository} cannot be downloaded: {error}")
    with caplog.at_level(logging.INFO, "hotseat"):
        example["main"]()
    output = capsys.readouterr().out
    assert "20 of 20 answers are the same" in output
    assert "Paris" in output
    assert any(message.startswith("offload ") for message in caplog.messages)
    assert not [record for record in caplog.records if record.name == "hotseat" and "refers" in record.message]

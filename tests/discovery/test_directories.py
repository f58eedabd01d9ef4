"""Which files in a directory are models, and what they are named."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotseat.config import ConfigError
from hotseat.discovery import ModelKind, scan_directory
from tests.support.model_stores import CHAT_CONFIG, MODEL, PROJECTOR, encode_gguf, write_files


def get_projector_names(directory):
    models = scan_directory(directory).models
    return {model.name: model.projector_path and model.projector_path.name for model in models}


def test_every_model_is_served_at_any_depth(tmp_path, load_config):
    names = ["top.gguf", "chat/llama.gguf", "chat/qwen.gguf", "a/b/c/d/deep.GGUF", "plain/no-suffix", "x/qwen.gguf"]
    write_files(tmp_path, dict.fromkeys([*names, "top/inner.gguf", "half.gguf.part", ".git/object"], MODEL))
    (tmp_path / "a/b/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.gguf")
    for config in (load_config(tmp_path), load_config(models_directory=tmp_path)):
        assert set(config.models) == {"top", "top/inner.gguf", "chat/llama", "chat/qwen", "plain", "x", "a/b/c/d"}
        assert [config.name_index[name].id for name in ("chat", "llama", "deep")] == ["chat/llama"] * 2 + ["a/b/c/d"]
        assert "qwen" not in config.name_index
        assert config.warnings == ()


def test_presets_section_keeps_its_name_when_its_directory_has_several_models(tmp_path, load_config):
    write_files(tmp_path, {"m/chat/a.gguf": MODEL, "m/chat/b.gguf": MODEL, "presets.ini": b"[chat]\nngl = 9"})
    config = load_config(models_directory=tmp_path / "m", presets_path=tmp_path / "presets.ini")
    assert config.models["chat"].server.argv[1:5] == ("--model", str(tmp_path / "m/chat/a.gguf"), "--n-gpu-layers", "9")
    assert set(config.models) == {"chat", "chat/b"}


@pytest.mark.parametrize(
    "header",
    [
        encode_gguf("dflash"),
        encode_gguf("eagle3"),
        encode_gguf("gemma4-assistant"),
        encode_gguf("qwen35", tensor_count=20, block_count=65, nextn_predict_layers=1),
        encode_gguf(None, type="imatrix"),
        encode_gguf("llama", type="adapter"),
        encode_gguf("controlvector"),
        encode_gguf(None, split__no=1),
    ],
    ids=range(8),
)
def test_auxiliary_file_is_recognized_by_its_header(tmp_path, header):
    model_header = encode_gguf("qwen35", block_count=65, nextn_predict_layers=1)
    result = scan_directory(write_files(tmp_path, {"m/a.gguf": header, "m/b-mmproj-imatrix.gguf": model_header}))
    assert [(model.name, model.path.name) for model in result.models] == [("m", "b-mmproj-imatrix.gguf")]
    assert (result.models[0].draft_path, result.skipped) == (None, [])


def test_projector_stays_with_its_model(tmp_path):
    files = {
        "named/gemma-Q4_K_M.gguf": MODEL,
        "named/gemma-Q8_0.gguf": MODEL,
        "named/text.gguf": MODEL,
        "named/mmproj-gemma-BF16.gguf": PROJECTOR,
        "named/mmproj-gemma-F16.gguf": PROJECTOR,
        "named/._mmproj-gemma-F16.gguf": b"\0\5\26\7",
        "width/narrow.gguf": encode_gguf(embedding_length=512),
        "width/wide.gguf": encode_gguf(embedding_length=4096),
        "width/eyes.gguf": encode_gguf("clip", vision__projection_dim=4096),
        "big/Q8_0/big-00001-of-00002.gguf": MODEL,
        "big/Q8_0/big-00002-of-00002.gguf": MODEL,
        "big/mmproj.gguf": PROJECTOR,
    }
    assert get_projector_names(write_files(tmp_path, files)) == {
        "named/gemma-Q4_K_M": "mmproj-gemma-F16.gguf",
        "named/gemma-Q8_0": "mmproj-gemma-F16.gguf",
        "named/text": None,
        "width/narrow": None,
        "width/wide": "eyes.gguf",
        "big/Q8_0": "mmproj.gguf",
    }


def test_ambiguous_projector_is_reported_and_not_attached(tmp_path):
    write_files(tmp_path, {"a.gguf": MODEL, "b.gguf": MODEL, "mmproj.gguf": PROJECTOR})
    assert get_projector_names(tmp_path) == {"a": None, "b": None}
    assert "fits several models" in scan_directory(tmp_path).skipped[0].reason


def test_shell_pattern_serves_only_the_models(tmp_path, load_config):
    write_files(tmp_path, {"a-00001-of-00002.gguf": MODEL, "a-00002-of-00002.gguf": MODEL, "mmproj.gguf": PROJECTOR})
    (model,) = load_config(*sorted(tmp_path.iterdir())).models.values()
    assert (model.id, model.server.argv[3]) == ("a-00001-of-00002", "--mmproj")
    with pytest.raises(ConfigError, match=r"mmproj\.gguf: it is a multimodal projector"):
        load_config(tmp_path / "mmproj.gguf")


def test_damaged_model_costs_only_itself(tmp_path, load_config):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
    damaged_files = {
        "empty.gguf": b"",
        "page.gguf": b"<html>",
        "truncated.gguf": MODEL[:30],
        "head-00001-of-00002.gguf": MODEL,
        "tail-00002-of-00002.gguf": MODEL,
        "flux.gguf": encode_gguf("flux"),
        "latin\udce9.gguf": MODEL,
        "broken/config.json": b"[",
        "broken/model.safetensors": b"",
        "partial/config.json": CHAT_CONFIG,
        "partial/model.safetensors.index.json": index,
        "partial/1.safetensors": b"",
    }
    write_files(tmp_path, damaged_files | {"intact.gguf": MODEL})
    (tmp_path / "dangling.gguf").symlink_to("nowhere")
    config = load_config(tmp_path)
    assert list(config.models) == ["intact"]
    warnings = "\n".join(config.warnings).encode()
    for name in b"empty page truncated head tail flux latin broken partial dangling".split():
        assert b"/" + name in warnings


@given(st.dictionaries(st.integers(0, 400), st.integers(0, 255), max_size=4), st.integers(0, 400))
def test_corrupt_header_raises_nothing(tmp_path_factory, edits, length):
    data = bytearray(encode_gguf(name="a", block_count=2, pooling_type=1, tokenizer__ggml__tokens=["a", "b"]))
    for offset, value in edits.items():
        data[offset % len(data)] = value
    directory = write_files(tmp_path_factory.getbasetemp() / "corrupt", {"a.gguf": data[:length], "b.gguf": MODEL})
    assert "b" in [model.name for model in scan_directory(directory).models]


@pytest.mark.parametrize(
    ("config", "extra_file", "expected_kind"),
    [
        ({"architectures": ["Gemma3ForConditionalGeneration"]}, "", ModelKind.CHAT),
        ({"architectures": ["Qwen3ForCausalLM"]}, "modules.json", ModelKind.EMBEDDING),
        ({"architectures": ["BertForSequenceClassification"], "id2label": {0: "a"}}, "", ModelKind.RERANKING),
        ({"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper"}, "", ModelKind.TRANSCRIPTION),
        ({"architectures": ["ResNetForImageClassification"]}, "", None),
        ({"architectures": ["LlamaForCausalLM"], "quantization": {"bits": 4}}, "", None),
    ],
)
def test_kind_of_transformers_model(tmp_path, config, extra_file, expected_kind):
    files = {"config.json": json.dumps(config).encode(), "model.safetensors": b"", extra_file or "README.md": b"[]"}
    result = scan_directory(write_files(tmp_path, files))
    assert [model.kind for model in result.models] + [None] * len(result.skipped) == [expected_kind]


def test_named_models_keep_the_automatic_budget_beside_a_configuration_file(tmp_path, load_config):
    yaml_text = b"models: {other: {cmd: 'run ${PORT}'}}\n"
    write_files(tmp_path, {"a.gguf": MODEL, "plain.yaml": yaml_text, "sized.yaml": yaml_text + b"budget: 2GiB"})
    config = load_config(tmp_path / "a.gguf", config_path=tmp_path / "plain.yaml")
    assert (config.budget, config.colocation_rules) == ("auto", None)
    assert load_config(tmp_path / "a.gguf", config_path=tmp_path / "sized.yaml").budget == 2 << 30
    assert load_config(config_path=tmp_path / "plain.yaml").budget is None

"""A Hugging Face model gets the server for its kind, or is refused by name before anything is loaded."""

import json
from importlib.util import find_spec

import pytest

from hotseat.backends.server.adapters import transformers_library
from hotseat.backends.server.engine_catalog import AdapterCatalog
from hotseat.config import ConfigError, ConfigSource
from hotseat.discovery.hub_cache import scan_hub_cache
from hotseat.discovery.sentence_transformers_files import get_absence_marker
from tests.support.model_stores import write_files, write_hub_snapshot

BERT = {"architectures": ["BertModel"], "model_type": "bert", "vocab_size": 9}
QWEN = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
REMOTE_CODE = {"auto_map": {"AutoModel": "modeling.Custom"}}

needs_libraries = pytest.mark.skipif(not find_spec("sentence_transformers"), reason="needs the transformers extra")


def encode_files(config, modules=None, library_type=None):
    contents = {"config.json": config, "model.safetensors": "", "tokenizer.json": ""}
    if modules is not None:
        contents["modules.json"] = [{"type": module, "path": "module"} for module in modules]
        contents["config_sentence_transformers.json"] = {"model_type": library_type}
    return {name: json.dumps(content).encode() for name, content in contents.items()}


def load_model(directory, files):
    source = ConfigSource(engines=AdapterCatalog(), model_arguments=(str(write_files(directory / "sample", files)),))
    return source.load_config().models["sample"]


@needs_libraries
@pytest.mark.parametrize(
    ("files", "expected_kind"),
    [
        (encode_files(BERT), "embedding"),
        (encode_files(BERT | REMOTE_CODE), "embedding"),  # the library has since gained its own implementation
        (encode_files(QWEN, []), "embedding"),
        (encode_files(QWEN, [], "CrossEncoder"), "reranking"),
        (encode_files({"architectures": ["Wav2Vec2ForCTC"], "model_type": "wav2vec2"}), "speech-to-text"),
    ],
)
def test_model_gets_a_private_server_for_its_kind(tmp_path, files, expected_kind):
    model = load_model(tmp_path, files)
    assert model.served_kinds == (expected_kind,) and expected_kind in model.server.argv and model.server.is_private


@needs_libraries
@pytest.mark.parametrize(
    ("files", "expected_reason"),
    [
        (encode_files(BERT | REMOTE_CODE | {"architectures": ["JinaBertModel"]}), "trust_remote_code"),
        (encode_files(BERT | {"model_type": "invented"}), "does not know its model_type"),
        (encode_files(QWEN | {"model_type": "invented"}), "does not know its model_type"),
        (encode_files(BERT, ["pylate.models.Dense"]), "third-party code"),
        (encode_files(BERT, ["sentence_transformers.models.Pooling"]), "module/config.json is missing"),
        (encode_files(BERT, [], "SparseEncoder"), "SparseEncoder"),
        (encode_files(BERT) | {"modules.json": b"{"}, "modules.json is missing or damaged"),
        (encode_files({"architectures": ["VitsModel"], "vocab_size": 9, "sampling_rate": 16000}), "VitsModel"),
        (encode_files({"architectures": ["WhisperForAudioClassification"], "model_type": "whisper"}), "Whisper"),
    ],
)
def test_unsupported_model_is_refused_by_name(tmp_path, files, expected_reason):
    with pytest.raises(ConfigError, match=f"Cannot serve .*sample: .*{expected_reason}"):
        load_model(tmp_path, files)


def test_missing_library_is_reported_at_start_up(tmp_path, monkeypatch):
    def find_directory(name):
        return None if name == "sentence_transformers" else tmp_path

    monkeypatch.setattr(transformers_library, "_find_package_directory", find_directory)
    with pytest.raises(ConfigError, match="Cannot serve sample: sentence-transformers is not installed"):
        load_model(tmp_path, encode_files(BERT))


def test_cached_embedding_model_needs_its_pooling_settings_or_proof_that_it_has_none(tmp_path):
    snapshot = write_hub_snapshot(tmp_path, "org/bert", encode_files(BERT))
    assert "hotseat pull org/bert" in scan_hub_cache(tmp_path).skipped[0].reason
    write_files(tmp_path, {get_absence_marker(snapshot): b""})
    assert [model.name for model in scan_hub_cache(tmp_path).models] == ["org/bert"]

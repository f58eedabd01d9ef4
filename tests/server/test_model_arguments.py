"""Models that are named on the command line."""

import gguf
import pytest

from hotseat.backends.server.engine_catalog import AdapterCatalog
from hotseat.config import ConfigError, ConfigSource
from tests.support.model_stores import CHAT_CONFIG, MODEL, PROJECTOR

FILE_CONTENTS = {"llama-server": b"", "transformers": b"", "config.json": CHAT_CONFIG, "mmproj.gguf": PROJECTOR}


def load_models(arguments, **options):
    return ConfigSource(engines=AdapterCatalog(), model_arguments=arguments, **options).load_config()


@pytest.fixture
def create_files(tmp_path, monkeypatch):
    """Return a function that creates files in the working directory. Fakes of both programs are on PATH."""

    def create_files(*names):
        for path in map(tmp_path.joinpath, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(FILE_CONTENTS.get(path.name, MODEL))
            path.chmod(0o755)

    create_files("bin/llama-server", "bin/transformers")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.chdir(tmp_path)
    return create_files


def test_file_is_named_by_its_stem_and_sized_automatically(create_files, tmp_path):
    create_files("blob")
    (tmp_path / "Qwen3-0.6B.gguf").symlink_to("blob")
    config = load_models(("Qwen3-0.6B.gguf",))
    server = config.models["Qwen3-0.6B"].server
    assert server.argv[:3] == ("llama-server", "--model", str(tmp_path / "Qwen3-0.6B.gguf"))
    assert (server.saves_slots, config.budget, config.colocation_rules, config.max_models) == (True, "auto", None, None)
    assert load_models(("Qwen3-0.6B.gguf",), budget="cuda:0=1G, cuda:1=2G").budget["cuda:1"] == 2 << 30


def test_llama_server_flags_apply_to_every_file_but_alias_needs_a_single_file(create_files):
    create_files("a.gguf", "b.gguf")
    flags = {"--alias": ("--alias", "chat"), "--ctx-size": ("--ctx-size", "64")}
    assert load_models(("a.gguf",), llama_arguments=flags).name_index["chat"].id == "a"
    config = load_models(("a.gguf", "b.gguf"), llama_arguments=flags)
    assert [model.server.argv[3:5] for model in config.name_index.values()] == [("--ctx-size", "64")] * 2
    assert config.warnings[0].startswith("--alias has no effect")


def test_directory_yields_gguf_and_transformers_models(create_files, tmp_path):
    create_files("all/a.gguf", "all/b/b-q4.gguf", "all/b/mmproj.gguf", "all/c/config.json", "all/c/model.safetensors")
    models = load_models(("all",)).models
    assert sorted(models) == ["a", "b", "c"]
    assert models["c"].server.argv[1:3] == ("serve", str(tmp_path / "all/c"))
    assert models["c"].upstream_model_name == str(tmp_path / "all/c")
    models = load_models(("all/b", "all/c/")).models
    assert list(models) == ["b-q4", "c"]
    assert "--mmproj" in models["b-q4"].server.argv


@pytest.mark.parametrize(("pooling", "flag"), [("MEAN", "--embeddings"), ("RANK", "--reranking")])
def test_model_with_pooling_gets_embedding_flags(create_files, pooling, flag):
    writer = gguf.GGUFWriter("e.gguf", "bert")
    writer.add_context_length(512)
    writer.add_pooling_type(gguf.PoolingType[pooling])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert load_models(("e.gguf",)).models["e"].server.argv[3:6] == (flag, "--ubatch-size", "512")


@pytest.mark.parametrize(
    ("models", "expected_message"),
    [
        (["gone/a.gguf"], "neither a file"),
        (["config.yaml"], "Write --config config.yaml"),
        (["bin"], "contains no model"),
        (["bin/llama-server"], "not a .gguf file"),
        (["x/a.gguf", "y/a.gguf"], "Two models would be named 'a'"),
    ],
)
def test_invalid_argument_is_rejected(create_files, models, expected_message):
    create_files("x/a.gguf", "y/a.gguf")
    with pytest.raises(ConfigError, match=expected_message):
        load_models(tuple(models))


def test_missing_program_is_reported_before_any_request(create_files, tmp_path):
    create_files("a.gguf")
    (tmp_path / "bin/llama-server").unlink()
    with pytest.raises(ConfigError, match=r"Install llama\.cpp"):
        load_models(("a.gguf",))

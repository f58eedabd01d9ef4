import struct

import gguf
import numpy
import pytest

from hotseat.discovery.gguf_groups import read_gguf_file
from hotseat.formats.gguf import MAX_ARRAY_DEPTH, read_hyperparameters, read_trailing_metadata

ARRAY_TYPE = 9


def write_nested_arrays(path, depth):
    header = struct.pack("<4sIQQQ1sI", b"GGUF", 3, 0, 1, 1, b"k", ARRAY_TYPE)
    path.write_bytes(header + struct.pack("<IQ", ARRAY_TYPE, 1) * (depth - 1) + struct.pack("<IQ", 0, 0))
    return path


@pytest.mark.parametrize("tensor_name, expected_kind", [("cls.output.weight", "reranking"), ("x.weight", "embedding")])
def test_keys_and_tensors_after_the_vocabulary_are_found(tmp_path, tensor_name, expected_kind):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "bert")
    writer.add_block_count(1)
    writer.add_causal_attention(False)
    writer.add_token_list(["a"] * 5000)
    writer.add_chat_template("t" * 5000)
    writer.add_file_type(7)
    for name in ("token_embd.weight", tensor_name):
        writer.add_tensor(name, numpy.zeros(4, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert read_gguf_file(tmp_path / "m.gguf").build_model().kind == expected_kind
    assert read_trailing_metadata(tmp_path / "m.gguf") == (7, "t" * 5000)


def test_array_depth_is_limited(tmp_path):
    value = read_hyperparameters(write_nested_arrays(tmp_path / "a.gguf", MAX_ARRAY_DEPTH))["k"]
    assert str(value) == "[" * MAX_ARRAY_DEPTH + "]" * MAX_ARRAY_DEPTH
    with pytest.raises(ValueError, match="nested more than 16 levels"):
        read_hyperparameters(write_nested_arrays(tmp_path / "b.gguf", MAX_ARRAY_DEPTH + 1))

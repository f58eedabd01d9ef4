"""Reads a GGUF's hyperparameters. The `gguf` package takes seconds per file, as it decodes the whole vocabulary."""

import mmap
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

GGUF_MAGIC = b"GGUF"
MAX_ARRAY_DEPTH = 16

_SCALAR_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING_TYPE, _ARRAY_TYPE = 8, 9
_MAX_KEPT_LENGTH = 4096  # longer strings and arrays are skipped; per-layer arrays are shorter
_MAX_VOCABULARY_BYTES = 64 << 20
_MAX_TEMPLATE_BYTES = 1 << 20
_TOKENS_KEY = "tokenizer.ggml.tokens"
_VOCABULARY_KEYS = (_TOKENS_KEY, "tokenizer.ggml.merges", "tokenizer.ggml.scores")
_TOKENS_PREFIX = _TOKENS_KEY.encode() + struct.pack("<II", _ARRAY_TYPE, _STRING_TYPE)
_EMBEDDING_NAME = "token_embd.weight"
_SEARCH_BYTES = 256 << 10  # holds the list of tensors, and the keys on one side of the vocabulary
_CLASSIFIER_NAMES = ("cls.weight", "cls.output.weight")


class TrailingMetadata(NamedTuple):
    """The keys that converters write after the vocabulary."""

    file_type: int | None = None
    chat_templates: str = ""  # the default one and the one for tools


def has_gguf_magic(path: Path) -> bool:
    with path.open("rb", buffering=0) as file:
        return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC


def read_hyperparameters(path: Path, needs_vocabulary_size: bool = True) -> dict[str, Any]:
    """Return what `parse_hyperparameters` returns for the file."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return parse_hyperparameters(data, needs_vocabulary_size)


def read_trailing_metadata(path: Path) -> TrailingMetadata:
    """Slower than `read_hyperparameters`, since it searches the header. Raise ValueError if that is corrupt."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        keys = ("general.file_type", "tokenizer.chat_template", "tokenizer.chat_template.tool_use")
        try:
            file_type, *templates = _GgufHeaderReader(data, _MAX_TEMPLATE_BYTES).find_values(keys)
        except (struct.error, KeyError, OverflowError) as error:
            raise ValueError("the GGUF header is corrupt or truncated") from error
    chat_templates = "".join(template for template in templates if isinstance(template, str))
    return TrailingMetadata(file_type if isinstance(file_type, int) else None, chat_templates)


def parse_hyperparameters(data: bytes | mmap.mmap, needs_vocabulary_size: bool = True) -> dict[str, Any]:
    """Return the metadata without key prefixes, `tensor_count`, `vocab_size` and an encoder's `has_classifier`.

    Raise ValueError if it is corrupt.
    """
    try:
        metadata = _GgufHeaderReader(data).read_metadata(needs_vocabulary_size)
    except (struct.error, KeyError, OverflowError) as error:
        raise ValueError("the GGUF header is corrupt or truncated") from error
    # Ollama sorts the keys, so `general.architecture` may follow the keys that it prefixes.
    prefix = f"{metadata.get('general.architecture')}."
    return {key.removeprefix("general.").removeprefix(prefix): value for key, value in metadata.items()}


class _GgufHeaderReader:
    def __init__(self, data: bytes | mmap.mmap, max_string_bytes: int = _MAX_KEPT_LENGTH) -> None:
        self._data = data
        self._max_string_bytes = max_string_bytes
        self._offset = 0

    def read_metadata(self, needs_vocabulary_size: bool) -> dict[str, Any]:
        magic, version, tensor_count, key_count = self._unpack("4sIQQ")
        if magic != GGUF_MAGIC or version not in (2, 3):
            raise ValueError("not a GGUF of version 2 or 3")
        metadata: dict[str, Any] = {"tensor_count": tensor_count}
        for _ in range(min(key_count, _MAX_KEPT_LENGTH)):
            key_offset, key = self._offset, self._read_value(_STRING_TYPE)
            if key in _VOCABULARY_KEYS:
                if needs_vocabulary_size:  # finding it may read megabytes
                    metadata |= self._find_vocabulary_size(key_offset)
                if f"{metadata.get('general.architecture')}.block_count" in metadata:
                    break
            metadata[key] = self._read_value(*self._unpack("I"))
        if metadata.get(f"{metadata.get('general.architecture')}.attention.causal") is False:
            metadata["has_classifier"] = self._has_classifier()
        return metadata

    def find_values(self, keys: Iterable[str]) -> list[Any]:
        """Return the value of each key, or None if it is absent. Each precedes or follows the whole vocabulary."""
        tensor_offset, values = self._find_tensor_list(), []
        for key in keys:
            self._offset = self._find_name(key, tensor_offset - _SEARCH_BYTES, tensor_offset)
            self._offset = self._offset or self._find_name(key, 0, _SEARCH_BYTES)
            values.append(self._read_value(*self._unpack("I")) if self._offset else None)
        return values

    def _has_classifier(self) -> bool:
        offset = self._find_tensor_list()
        return any(self._find_name(name, offset - _SEARCH_BYTES, offset + _SEARCH_BYTES) for name in _CLASSIFIER_NAMES)

    def _find_tensor_list(self) -> int:
        """Return an offset in the list that ends the header. Nearly every model has a token embedding."""
        return self._find_name(_EMBEDDING_NAME, 0, _MAX_VOCABULARY_BYTES) or len(self._data)

    def _find_name(self, name: str, start_offset: int, end_offset: int) -> int:
        """Return the offset that follows a key or a tensor's name, or 0 if it is absent."""
        encoded_name = struct.pack("<Q", len(name)) + name.encode()
        offset = self._data.find(encoded_name, max(0, start_offset), end_offset)
        return 0 if offset < 0 else offset + len(encoded_name)

    def _find_vocabulary_size(self, start_offset: int) -> dict[str, int]:
        """Search for the token array, which is a hundred times faster than decoding the arrays that precede it."""
        offset = self._data.find(_TOKENS_PREFIX, start_offset, start_offset + _MAX_VOCABULARY_BYTES)
        if offset < 0:
            return {}
        return {"vocab_size": struct.unpack_from("<Q", self._data, offset + len(_TOKENS_PREFIX))[0]}

    def _read_value(self, value_type: int, depth: int = 0) -> Any:
        if value_type == _STRING_TYPE:
            (length,) = self._unpack("Q")
            self._offset += length
            if length >= self._max_string_bytes:
                return ""
            return self._data[self._offset - length : self._offset].decode(errors="replace")
        if value_type != _ARRAY_TYPE:
            return self._unpack(_SCALAR_FORMATS[value_type])[0]
        if depth == MAX_ARRAY_DEPTH:
            raise ValueError(f"GGUF arrays are nested more than {MAX_ARRAY_DEPTH} levels deep")
        value_type, count = self._unpack("IQ")
        if count < _MAX_KEPT_LENGTH:
            return [self._read_value(value_type, depth + 1) for _ in range(count)]
        if value_type == _STRING_TYPE:
            for _ in range(min(count, 1 << 21)):
                self._read_value(_STRING_TYPE)
        else:
            self._offset += count * struct.calcsize(_SCALAR_FORMATS[value_type])
        return []

    def _unpack(self, struct_format: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{struct_format}", self._data, self._offset)
        self._offset += struct.calcsize(f"<{struct_format}")
        return values

"""Limits the nesting depth of JSON before a recursive decoder reads it. A decoder's own limit is the C stack's size."""

from collections.abc import Iterator
from itertools import accumulate
from mmap import mmap

import msgspec

MAX_JSON_DEPTH = 1000

_CHUNK_BYTES = 64 << 10  # bounds the temporary copies
_BLOCK_BRACKETS = 512
_OPEN, _CLOSE = b"["[0], b"]"[0]
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NON_STRUCTURAL = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_DEPTH_DELTAS = {_OPEN: 1, _CLOSE: -1}

type JsonBuffer = bytes | bytearray | mmap


class JsonDepthError(msgspec.DecodeError):
    """Arrays and objects are nested more than `MAX_JSON_DEPTH` levels deep."""


def decode_bounded_json[T](data: JsonBuffer | str, target_type: type[T]) -> T:
    """`msgspec.json.decode`, after `check_json_depth`."""
    check_json_depth(data)
    return msgspec.json.decode(data, type=target_type)


def check_json_depth(data: JsonBuffer | str) -> None:
    """Raise `JsonDepthError` if `data` exceeds `MAX_JSON_DEPTH`. `data` need not be valid JSON."""
    if len(data) <= MAX_JSON_DEPTH:
        return
    if isinstance(data, str):
        data = data.encode(errors="replace")
    if len(data) <= _CHUNK_BYTES and (chunk := data[:]).count(b"[") + chunk.count(b"{") <= MAX_JSON_DEPTH:
        return
    depth = 0
    for brackets in _iterate_brackets(data):
        for offset in range(0, len(brackets), _BLOCK_BRACKETS):
            block = brackets[offset : offset + _BLOCK_BRACKETS]
            open_count = block.count(_OPEN)
            may_exceed = depth + open_count > MAX_JSON_DEPTH
            if may_exceed and depth + max(accumulate(map(_DEPTH_DELTAS.__getitem__, block))) > MAX_JSON_DEPTH:
                raise JsonDepthError(f"JSON is nested too deeply: the limit is {MAX_JSON_DEPTH:,} levels")
            depth += 2 * open_count - len(block)


def _iterate_brackets(data: JsonBuffer) -> Iterator[bytes]:
    """Yield the brackets outside strings, one chunk of `data` at a time, with braces mapped to `[` and `]`."""
    in_string, pending_escape = False, b""
    for offset in range(0, len(data), _CHUNK_BYTES):
        chunk = pending_escape + data[offset : offset + _CHUNK_BYTES]
        if in_string and b'"' not in chunk and not chunk.endswith(b"\\"):  # base64 media takes only this branch
            pending_escape = b""
            continue
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        pending_escape = b"\\" if chunk.endswith(b"\\") else b""
        # Removing adjacent quotes preserves the parity of the rest, and leaves `split` few segments to allocate.
        segments = chunk.translate(_BRACES_TO_BRACKETS, _NON_STRUCTURAL).replace(b'""', b"").split(b'"')
        yield b"".join(segments[in_string::2])
        in_string ^= len(segments) % 2 == 0

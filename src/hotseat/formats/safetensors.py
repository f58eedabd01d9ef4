"""Reads the header of a safetensors file."""

from pathlib import Path

import msgspec

from hotseat.json_depth import decode_bounded_json

_MAX_HEADER_BYTES = 100 << 20


class TensorInfo(msgspec.Struct):
    dtype: str = ""
    shape: list[int] = []
    data_offsets: tuple[int, int] = (0, 0)

    @property
    def size_bytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


def read_tensor_infos(path: Path) -> dict[str, TensorInfo]:
    """Return the tensors by name. Raise ValueError if the header is corrupt."""
    with path.open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
    tensors = decode_bounded_json(header, dict[str, TensorInfo])
    tensors.pop("__metadata__", None)
    return tensors

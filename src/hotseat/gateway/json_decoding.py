"""Decodes JSON request bodies, including the invalid forms that common clients produce."""

import json
import sys
from contextlib import suppress
from mmap import mmap

import msgspec

from hotseat.gateway.errors import HttpError
from hotseat.json_depth import JsonDepthError, check_json_depth

_NON_FINITE_REPLACEMENTS = {"NaN": None, "Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}


def check_body_depth(data: bytearray | mmap) -> None:
    try:
        check_json_depth(data)
    except JsonDepthError as error:
        raise HttpError(400, f"The body's {error}. Flatten it.", "bad_json") from None


def decode_json[T](data: bytearray | mmap, schema: type[T]) -> T:
    """Decode `data`, which must have passed `check_body_depth`."""
    try:
        try:
            return msgspec.json.decode(data, type=schema)
        except msgspec.DecodeError as error:
            if isinstance(error, msgspec.ValidationError) or not (repaired := _repair_json(data)):
                raise
        return msgspec.json.decode(repaired, type=schema)
    except msgspec.ValidationError as error:
        raise HttpError(400, f"The body does not match the expected schema: {error}.", "bad_request") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HttpError(400, f"The body is not valid JSON: {error}.", "bad_json") from None


def _repair_json(data: bytearray | mmap) -> bytes | None:
    """Repair PowerShell's byte-order mark, Python's NaN and JavaScript's lone surrogates. Return None on failure."""
    with suppress(ValueError):
        text = json.dumps(
            json.loads(str(data, "utf-8-sig"), parse_constant=_NON_FINITE_REPLACEMENTS.get), ensure_ascii=False
        )
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
    return None

"""A transcript, and its representations in OpenAI's response formats."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from aiohttp import web
from msgspec import Struct

from hotseat.model_servers.http_server import encode_json_response

type ResponseFormat = Literal["json", "text", "verbose_json", "srt", "vtt"]

_MAX_SEGMENT_S = 7  # the usual limit for one subtitle
_MIN_PAUSE_S = 0.5


class TimedText(Struct):
    text: str
    start_s: float
    end_s: float


class Transcript(Struct):
    text: str
    duration_s: float
    language: str = ""  # empty if the model does not report it
    segments: list[TimedText] = []
    words: list[TimedText] | None = None


def group_words(words: Sequence[TimedText], separator: str) -> list[TimedText]:
    """Return segments that end at a pause or at the end of a sentence."""
    segments: list[TimedText] = []
    for word in words:
        if segments and _can_extend_segment(segment := segments[-1], word):
            segments[-1] = TimedText(segment.text + separator + word.text, segment.start_s, word.end_s)
        else:
            segments.append(word)
    return segments


def build_transcript_response(transcript: Transcript, response_format: ResponseFormat, is_stream: bool) -> web.Response:
    if is_stream:
        events = (
            {"type": "transcript.text.delta", "delta": transcript.text},
            {"type": "transcript.text.done", "text": transcript.text},
        )
        body = b"".join(b"data: %s\n\n" % msgspec.json.encode(event) for event in events)
        return web.Response(body=body, content_type="text/event-stream")
    if response_format == "text":
        return web.Response(text=f"{transcript.text}\n")
    if response_format in ("srt", "vtt"):
        return web.Response(text=_format_subtitles(transcript.segments, is_vtt=response_format == "vtt"))
    fields = {"text": transcript.text, "usage": {"type": "duration", "seconds": math.ceil(transcript.duration_s)}}
    return encode_json_response(fields | (_build_verbose_fields(transcript) if response_format != "json" else {}))


def _can_extend_segment(segment: TimedText, word: TimedText) -> bool:
    is_continuous = word.start_s - segment.end_s < _MIN_PAUSE_S and not segment.text.endswith((".", "?", "!"))
    return is_continuous and word.end_s - segment.start_s <= _MAX_SEGMENT_S


def _build_verbose_fields(transcript: Transcript) -> dict[str, Any]:
    segments = [
        {"id": index, "start": segment.start_s, "end": segment.end_s, "text": segment.text}
        for index, segment in enumerate(transcript.segments)
    ]
    fields = {"language": transcript.language, "duration": transcript.duration_s, "segments": segments}
    if transcript.words is None:
        return fields
    words = [{"word": word.text.strip(), "start": word.start_s, "end": word.end_s} for word in transcript.words]
    return fields | {"words": words}


def _format_subtitles(segments: Sequence[TimedText], is_vtt: bool) -> str:
    cues = ["WEBVTT\n\n"] if is_vtt else []
    for number, segment in enumerate(segments, 1):
        times = " --> ".join(_format_time(time_s, is_vtt) for time_s in (segment.start_s, segment.end_s))
        cues.append(("" if is_vtt else f"{number}\n") + f"{times}\n{segment.text.strip()}\n\n")
    return "".join(cues)


def _format_time(time_s: float, is_vtt: bool) -> str:
    seconds, milliseconds = divmod(round(time_s * 1000), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{'.' if is_vtt else ','}{milliseconds:03}"

"""OpenAI's `/v1/audio/transcriptions` and `/v1/audio/translations`, on the speech recognition pipeline.

`transformers serve` has the first route too, but it drops all audio after 30 s, runs no CTC model, and ignores
`language`, `prompt` and `response_format`.
"""

from typing import IO, Annotated, Any, Literal, cast

import msgspec
from aiohttp import web
from msgspec import Meta, Struct, field
from transformers import pipeline
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from hotseat.model_servers.audio import Waveform, decode_audio, split_waveform
from hotseat.model_servers.http_server import InvalidInputError
from hotseat.model_servers.inference import InferenceThread
from hotseat.model_servers.transcript import (
    ResponseFormat,
    TimedText,
    Transcript,
    build_transcript_response,
    group_words,
)

_WINDOW_S = 30  # Whisper's input length. It also bounds the memory of the other models, which is quadratic in length.
_MAX_PROMPT_TOKENS = 180  # Whisper's decoder has 448 positions, of which the pipeline reserves 256 for its output


class TranscriptionOptions(Struct):
    is_translation: bool
    response_format: ResponseFormat = "json"
    language: str = ""
    prompt: str = ""
    temperature: Annotated[float, Meta(ge=0, le=1)] = 0
    timestamp_granularities: list[Literal["segment", "word"]] = []
    is_stream: bool = field(default=False, name="stream")

    @property
    def needs_timestamps(self) -> bool:
        return self.response_format not in ("json", "text")

    @property
    def needs_words(self) -> bool:
        return self.response_format == "verbose_json" and "word" in self.timestamp_granularities


class TranscriptionService:
    def __init__(self, model_directory: str) -> None:
        self._pipeline = cast(Any, pipeline("automatic-speech-recognition", model_directory))
        self._sampling_rate: int = self._pipeline.feature_extractor.sampling_rate
        self._thread = InferenceThread(self._pipeline.model)
        self.handlers = dict.fromkeys(("/audio/transcriptions", "/audio/translations"), self._handle_request)

    async def _handle_request(self, request: web.Request) -> web.Response:
        file, options = await _read_form(request)
        transcript = await self._thread.run_call(self._transcribe_file, file, options)
        return build_transcript_response(transcript, options.response_format, options.is_stream)

    def _transcribe_file(self, file: IO[bytes], options: TranscriptionOptions) -> Transcript:
        is_whisper = self._pipeline.type == "seq2seq_whisper"
        if options.is_translation and not is_whisper:
            raise InvalidInputError("Only Whisper models translate. Use /v1/audio/transcriptions.")
        waveform = decode_audio(file, self._sampling_rate)
        if is_whisper:
            return self._run_whisper(waveform, options)
        return (
            self._run_ctc(waveform, options) if self._pipeline.type == "ctc" else self._run_windows(waveform, options)
        )

    def _run_whisper(self, waveform: Waveform, options: TranscriptionOptions) -> Transcript:
        duration_s, arguments = len(waveform) / self._sampling_rate, self._build_whisper_arguments(options)
        # Whisper uses its timestamps to advance through audio that is longer than its window.
        timestamps = "word" if options.needs_words else options.needs_timestamps or duration_s > _WINDOW_S
        needs_language = options.response_format == "verbose_json"
        output = self._pipeline(
            waveform, return_timestamps=timestamps, return_language=needs_language or None, generate_kwargs=arguments
        )
        chunks = _parse_chunks(output, duration_s) if timestamps else []
        language = next(filter(None, (chunk.get("language") for chunk in output.get("chunks", ()))), "english")
        if options.needs_words:
            return Transcript(output["text"].strip(), duration_s, language, group_words(chunks, ""), chunks)
        return Transcript(output["text"].strip(), duration_s, language, chunks)

    def _build_whisper_arguments(self, options: TranscriptionOptions) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        language = options.language.lower().replace("_", "-").partition("-")[0]  # browsers report `en-US`
        language_code = "" if language == "auto" else TO_LANGUAGE_CODE.get(language, language)
        language_tokens = getattr(self._pipeline.model.generation_config, "lang_to_id", None) or {}
        if language_code and f"<|{language_code}|>" not in (language_tokens or ["<|en|>"]):
            codes = ", ".join(code for code in LANGUAGES if f"<|{code}|>" in language_tokens) or "en"
            raise InvalidInputError(f"This model does not support `language` {language[:40]!r}. Use one of: {codes}.")
        if language_tokens:  # an English-only model rejects both arguments
            arguments |= {"language": language_code} if language_code else {}
            arguments |= {"task": "translate"} if options.is_translation else {}
        if options.temperature:
            arguments |= {"temperature": options.temperature, "num_beams": 1}
        if options.prompt.strip():
            arguments["prompt_ids"] = self._encode_prompt(options.prompt)
        return arguments

    def _encode_prompt(self, prompt: str) -> Any:
        """Keep the start token and the end of a long prompt, as OpenAI does."""
        try:
            token_ids = self._pipeline.tokenizer.get_prompt_ids(prompt, return_tensors="pt")
        except ValueError as error:
            raise InvalidInputError(f"`prompt` is invalid: {error}") from None
        indexes = [0, *range(1, len(token_ids))[-_MAX_PROMPT_TOKENS:]]
        return token_ids[indexes].to(self._pipeline.device)

    def _run_ctc(self, waveform: Waveform, options: TranscriptionOptions) -> Transcript:
        duration_s = len(waveform) / self._sampling_rate
        output = self._pipeline(
            waveform,
            chunk_length_s=_WINDOW_S if duration_s > _WINDOW_S else None,
            return_timestamps="word" if options.needs_timestamps else None,
        )
        words = _parse_chunks(output, duration_s)
        segments = group_words(words, " ")
        return Transcript(output["text"].strip(), duration_s, "", segments, words if options.needs_words else None)

    def _run_windows(self, waveform: Waveform, options: TranscriptionOptions) -> Transcript:
        """For models with no timestamps, such as Moonshine. Each window is one segment."""
        if options.needs_words:
            raise InvalidInputError("This model has no word timestamps. Remove `timestamp_granularities`.")
        segments, start_s = [], 0.0
        for window in split_waveform(waveform, _WINDOW_S * self._sampling_rate):
            end_s = start_s + len(window) / self._sampling_rate
            segments.append(TimedText(self._pipeline(window)["text"].strip(), start_s, end_s))
            start_s = end_s
        return Transcript(" ".join(segment.text for segment in segments), start_s, "", segments)


async def _read_form(request: web.Request) -> tuple[IO[bytes], TranscriptionOptions]:
    try:
        form = await request.post()
        fields: dict[str, Any] = {name: value for name, value in form.items() if value}
        granularities = form.getall("timestamp_granularities[]", []) + form.getall("timestamp_granularities", [])
        fields |= {"timestamp_granularities": granularities, "is_translation": request.path.endswith("translations")}
        options = msgspec.convert(fields, TranscriptionOptions, strict=False)
    except (ValueError, LookupError) as error:
        raise InvalidInputError(f"The form is invalid: {error}.") from None
    if not isinstance(upload := form.get("file"), web.FileField):
        raise InvalidInputError("The request has no `file`. Send the audio as a file in multipart/form-data.")
    return upload.file, options


def _parse_chunks(output: dict[str, Any], duration_s: float) -> list[TimedText]:
    """Whisper omits the last timestamp if the audio ends inside a word, and may predict one past the end."""
    chunks: list[TimedText] = []
    for chunk in output.get("chunks", ()):
        start_s, end_s = chunk["timestamp"]
        start_s = (chunks[-1].end_s if chunks else 0) if start_s is None else min(float(start_s), duration_s)
        end_s = duration_s if end_s is None else min(float(end_s), duration_s)
        if chunk["text"].strip():
            chunks.append(TimedText(chunk["text"], start_s, max(start_s, end_s)))
    return chunks

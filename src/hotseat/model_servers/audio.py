"""Decodes uploaded audio with the FFmpeg libraries that PyAV bundles."""

from collections.abc import Iterator
from itertools import chain
from typing import IO

import av
import numpy as np
from numpy.typing import NDArray

from hotseat.model_servers.http_server import InvalidInputError

type Waveform = NDArray[np.float32]

MIN_DURATION_S = 0.1
MAX_DURATION_S = 3 * 3600  # a small file can decode to gigabytes

# Not the playlist formats, with which an upload could make FFmpeg read other files or URLs.
_CONTAINER_FORMATS = "aac,aiff,amr,asf,au,avi,caf,flac,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"


def decode_audio(file: IO[bytes], sampling_rate: int) -> Waveform:
    """Return the first audio stream, in mono at `sampling_rate`."""
    frames, sample_count = [], 0
    try:
        for frame in _iterate_frames(file, sampling_rate):
            frames.append(frame.to_ndarray()[0])
            sample_count += frame.samples
            if sample_count > MAX_DURATION_S * sampling_rate:
                raise InvalidInputError(f"The audio is longer than {MAX_DURATION_S} s. Split it.")
    except (av.FFmpegError, ValueError, OSError):
        message = "`file` is damaged or is not audio. Send WAV, MP3, M4A, MP4, WebM, Ogg, FLAC or AAC."
        raise InvalidInputError(message) from None
    if sample_count < MIN_DURATION_S * sampling_rate:
        raise InvalidInputError(f"`file` has less than {MIN_DURATION_S} s of audio. Send a longer recording.")
    return np.concatenate(frames, dtype=np.float32)


def split_waveform(waveform: Waveform, max_samples: int) -> Iterator[Waveform]:
    """Cut at the quietest point in the last third of each window, which is unlikely to be inside a word."""
    block_samples, block_count = max_samples // 300, 100
    search_start = max_samples - block_samples * block_count
    while len(waveform) > max_samples:
        levels = np.abs(waveform[search_start:max_samples]).reshape(block_count, block_samples).sum(axis=1)
        cut_index = search_start + int(levels.argmin()) * block_samples
        yield waveform[:cut_index]
        waveform = waveform[cut_index:]
    yield waveform


def _iterate_frames(file: IO[bytes], sampling_rate: int) -> Iterator[av.AudioFrame]:
    options = {"format_whitelist": _CONTAINER_FORMATS}
    with av.open(file, "r", container_options=options) as container:
        if container.streams.audio:
            resampler = av.AudioResampler("flt", "mono", sampling_rate)
            for frame in chain(container.decode(audio=0), [None]):  # None flushes the resampler
                yield from resampler.resample(frame)

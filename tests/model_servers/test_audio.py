"""Decoding and splitting of uploaded audio."""

import io
import wave
from pathlib import Path

import pytest

from hotseat.model_servers.http_server import InvalidInputError

audio = pytest.importorskip("hotseat.model_servers.audio", exc_type=ModuleNotFoundError)


def encode_wav(duration_s):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((2, 2, 44100, 0, "NONE", ""))
        writer.writeframes(bytes(int(duration_s * 44100) * 4))
    return file.getvalue()


def test_audio_is_resampled_to_mono_whatever_the_encoding_of_its_tags():
    data = encode_wav(1)
    latin1_tags = b"LIST\x10\0\0\0INFOINAM\4\0\0\0\xe9t\xe9\0"
    assert audio.decode_audio(io.BytesIO(data[:36] + latin1_tags + data[36:]), 16000).shape == (16000,)


@pytest.mark.parametrize(("duration_s", "expected_message"), [(0.05, "less than 0.1 s"), (3, "longer than 2 s")])
def test_duration_is_limited(monkeypatch, duration_s, expected_message):
    monkeypatch.setattr(audio, "MAX_DURATION_S", 2)
    with pytest.raises(InvalidInputError, match=expected_message):
        audio.decode_audio(io.BytesIO(encode_wav(duration_s)), 16000)


def test_playlist_reads_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("private.wav").write_bytes(encode_wav(1))
    with pytest.raises(InvalidInputError, match="is not audio"):
        audio.decode_audio(io.BytesIO(b"ffconcat version 1.0\nfile private.wav\n"), 16000)


def test_long_waveform_is_split_at_silence_and_loses_no_sample():
    waveform = audio.decode_audio(io.BytesIO(encode_wav(1)), 5000) + 1
    waveform[2500:2510] = 0
    assert [len(window) for window in audio.split_waveform(waveform, 3000)] == [2500, 2500]

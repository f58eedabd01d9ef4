"""The response formats of a transcript."""

import json

import pytest

from hotseat.model_servers.transcript import TimedText, Transcript, build_transcript_response, group_words

WORDS = [TimedText("a", 0, 0.25), TimedText("b", 0.5, 1), TimedText("c", 3661.5, 3662)]
TRANSCRIPT = Transcript("a b c", 3662, "english", group_words(WORDS, " "), WORDS)


@pytest.mark.parametrize(
    ("response_format", "expected_text"),
    [
        ("text", "a b c\n"),
        ("json", '{"text":"a b c","usage":{"type":"duration","seconds":3662}}'),
        ("srt", "1\n00:00:00,000 --> 00:00:01,000\na b\n\n2\n01:01:01,500 --> 01:01:02,000\nc\n\n"),
        ("vtt", "WEBVTT\n\n00:00:00.000 --> 00:00:01.000\na b\n\n01:01:01.500 --> 01:01:02.000\nc\n\n"),
    ],
)
def test_response_format(response_format, expected_text):
    assert build_transcript_response(TRANSCRIPT, response_format, is_stream=False).text == expected_text


def test_verbose_json_has_segments_and_words():
    fields = json.loads(build_transcript_response(TRANSCRIPT, "verbose_json", is_stream=False).text)
    assert fields["segments"][0] == {"id": 0, "start": 0, "end": 1, "text": "a b"}
    assert fields["words"][1] == {"word": "b", "start": 0.5, "end": 1}

import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotseat.config.llama_swap.command import split_command


@pytest.mark.parametrize(
    ("command", "argv"),
    [
        ("run \\\n  -a 1 \\  \n  # -b 2\n  -c #3", ["run", "-a", "1", "-c", "#3"]),
        ("""run '{"a": "b\\n"}' "x \\"y\\" \\$ \\n" a\\ b""", ["run", '{"a": "b\\n"}', 'x "y" $ \\n', "a b"]),
        ("run ~/a $HOME *.gguf | tee ''", ["run", "~/a", "$HOME", "*.gguf", "|", "tee", ""]),
        ('run "logs\\${PORT}.txt"', ["run", "logs\\${PORT}.txt"]),
        ("run 'never closed", ["run", "never closed"]),
        ('run --a="b c"d "open', ["run", "--a=b cd", "open"]),
        ("run mod\u00e8le\u00a0un.gguf", ["run", "mod\u00e8le\u00a0un.gguf"]),
    ],
)
def test_posix_command_splitting(command, argv):
    assert list(split_command(command, is_windows=False)) == argv


@pytest.mark.parametrize(
    ("command", "argv"),
    [
        (r'"C:\Program Files\run.exe" -m D:\m\a.gguf', [r"C:\Program Files\run.exe", "-m", r"D:\m\a.gguf"]),
        (r"run \\host\share 'a b'", ["run", r"\\host\share", "'a", "b'"]),
        (r'run "a ""b"" c" \"d "" "e\\" f', ["run", 'a "b" c', '"d', "", "e\\", "f"]),
    ],
)
def test_windows_command_splitting(command, argv):
    assert list(split_command(command, is_windows=True)) == argv


argv_strategy = st.lists(st.text(" \t'\"\\$`#ab\u00e9", max_size=8), max_size=5).map(
    lambda middle: ["run", *middle, "end"]
)


@given(argv_strategy)
def test_standard_library_quoting_round_trips(argv):
    assert list(split_command(shlex.join(argv), is_windows=False)) == argv
    assert list(split_command(subprocess.list2cmdline(argv), is_windows=True)) == argv


@given(st.text(" \n\r'\"\\#a"), st.booleans())
def test_any_text_splits_without_adding_characters(command, is_windows):
    assert set("".join(split_command(command, is_windows))) <= set(command + " ")

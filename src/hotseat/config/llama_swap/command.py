"""Splits `cmd` into arguments as llama-swap does: without a shell, and with an unclosed quote extending to the end."""

import re
import sys

_POSIX_WORD = re.compile(r"""(?:[^ \t\n'"\\]+|\\.?|'[^']*'?|"(?:[^"\\]+|\\.?)*"?)+""", re.DOTALL)
_POSIX_QUOTING = re.compile(r"""\\(.?)|'([^']*)'?|"((?:[^"\\]+|\\.?)*)"?""", re.DOTALL)
# ${PORT} and ${PID} are replaced with digits, which a backslash does not escape.
_ESCAPE_IN_QUOTES = re.compile(r"""\\(?!\$\{P(?:ORT|ID)\})(?:([$`"\\])|\n|\Z)""")
_WINDOWS_TOKEN = re.compile(r"""(\\*)("+)|([ \t\r\n]+)|\\+|[^"\\ \t\r\n]+""")


def strip_comments(command: str) -> str:
    return "\n".join(line for line in command.split("\n") if not line.lstrip().startswith("#"))


def split_command(command: str, is_windows: bool = sys.platform == "win32") -> tuple[str, ...]:
    lines = strip_comments(command).split("\n")
    joined = "\n".join(line.strip()[:-1] + " " if line.rstrip().endswith("\\") else line for line in lines)
    return _split_windows_command(joined) if is_windows else _split_posix_command(joined)


def split_quoted_words(command: str) -> list[str]:
    """Return the words of a POSIX command as they are written, with their quotes and escapes."""
    return _POSIX_WORD.findall(command)


def _split_posix_command(command: str) -> tuple[str, ...]:
    def remove_quoting(match: re.Match[str]) -> str:
        escaped, single_quoted, double_quoted = match.groups()
        return _ESCAPE_IN_QUOTES.sub(r"\1", double_quoted) if double_quoted else escaped or single_quoted or ""

    return tuple(_POSIX_QUOTING.sub(remove_quoting, word) for word in split_quoted_words(command))


def _split_windows_command(command: str) -> tuple[str, ...]:
    words: list[str] = []
    is_quoted = is_in_word = False
    for match in _WINDOWS_TOKEN.finditer(command):
        backslashes, quotes, whitespace = match.groups()
        if whitespace and not is_quoted:
            is_in_word = False
            continue
        if not is_in_word:
            words.append("")
            is_in_word = True
        if not quotes:
            words[-1] += match[0]
            continue
        # Before a quote, each pair of backslashes is one backslash, and a remaining one escapes the quote.
        # Within quotes, a doubled quote is literal too.
        backslash_count, literal_quote_count = divmod(len(backslashes), 2)
        if unescaped_count := len(quotes) - literal_quote_count:
            doubled_count, has_closing_quote = divmod(unescaped_count if is_quoted else unescaped_count - 1, 2)
            literal_quote_count, is_quoted = literal_quote_count + doubled_count, not has_closing_quote
        words[-1] += "\\" * backslash_count + '"' * literal_quote_count
    return tuple(words)

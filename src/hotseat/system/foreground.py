"""Runs a command in the foreground: it shares this process's terminal, signals and exit status."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import NoReturn

from hotseat.system.processes import ManagedProcess, ProcessReaper

KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT", "SIGBREAK")
FORWARDED_SIGNALS = (*KEYBOARD_SIGNALS, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
ORPHAN_GRACE_PERIOD_S = 10


def run_in_foreground(argv: Sequence[str], env: Mapping[str, str]) -> int:
    """Return the return code of `argv` once all its descendants have exited. They die if this process is killed."""
    process: ManagedProcess | None = None
    pending_signals: list[int] = []

    def forward_signal(signal_number: int, _: object) -> None:
        if not process:
            pending_signals.append(signal_number)
        elif signal.Signals(signal_number).name not in KEYBOARD_SIGNALS or not _is_foreground_process_group():
            process.popen.send_signal(signal_number)

    for name in FORWARDED_SIGNALS:
        # The command must inherit as ignored any signal that `nohup` or a shell has set to be ignored.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is not signal.SIG_IGN:
            signal.signal(getattr(signal, name), forward_signal)
    with closing(ProcessReaper()) as reaper:
        process = reaper.spawn(argv, env, detach=False, close_fds=False)
        try:
            for signal_number in pending_signals:
                process.popen.send_signal(signal_number)
            return process.popen.wait()
        finally:
            process.stop(ORPHAN_GRACE_PERIOD_S)


def exit_with_status(returncode: int) -> NoReturn:
    """Exit as the command did. A negative `returncode` is raised as a signal, so that a shell script aborts."""
    if returncode < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-returncode, signal.SIG_DFL)
        signal.raise_signal(-returncode)
    sys.exit(returncode if returncode >= 0 else 128 - returncode)


def _is_foreground_process_group() -> bool:
    """Return whether the terminal sends keyboard signals to this process group, and so directly to the command."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False

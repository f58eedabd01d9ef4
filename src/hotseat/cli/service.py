"""`hotseat service`: runs `hotseat serve` as a systemd user unit."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from hotseat.errors import Error

CONTEXT_SETTINGS = {"ignore_unknown_options": True}  # they are passed to `hotseat serve`
UNIT_NAME = "hotseat.service"

_UNIT_HEADER = "# Written by `hotseat service install`. Run it again to change the arguments.\n"
_UNIT_TEMPLATE = """
[Unit]
Description=hotseat: many models, one GPU

[Service]
ExecStart={command}
WorkingDirectory={directory}
{environment}
ExecReload=kill -HUP $MAINPID
Restart=on-failure
RestartSec=5
# Signal only the main process. It stops each backend once that backend's requests have finished.
KillMode=mixed
TimeoutStopSec=10min
# A backend that runs out of memory must not cause systemd to stop the gateway.
OOMPolicy=continue

[Install]
WantedBy=default.target
"""
# A unit does not inherit the shell's environment, which selects the programs, the stores and the GPUs.
_VARIABLE_PATTERN = re.compile(
    r"PATH|LD_LIBRARY_PATH|PYTHONPATH|OLLAMA_MODELS|XDG_(CACHE|STATE)_HOME|SSL_CERT_FILE|(?i:(https?|no)_proxy)"
    r"|HOTSEAT_(STORES|STATE_DIR)|(HF|HUGGINGFACE|LLAMA|GGML)_\w+|\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER"
)


def manage_service(
    action: Annotated[Literal["install", "uninstall"], typer.Argument()],
    arguments: Annotated[list[str] | None, typer.Argument(help="For install: the arguments of `serve`.")] = None,
) -> None:
    """Install or uninstall a systemd user unit that runs `hotseat serve` with the given arguments."""
    if not shutil.which("systemctl"):
        raise Error("`hotseat service` requires systemd, and systemctl is not on PATH. Run `hotseat serve` instead.")
    unit_path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd/user" / UNIT_NAME
    try:
        if unit_path.exists() and not unit_path.read_bytes().startswith(_UNIT_HEADER.encode()):
            raise Error(f"{unit_path} was not written by `hotseat service install`. Move or delete it first.")
        if action == "install":
            _install_unit(unit_path, arguments or [])
        else:
            _uninstall_unit(unit_path)
    except OSError as error:
        raise Error(f"Cannot {action} {unit_path}: {error.strerror}.") from None


def format_unit(command: Sequence[str], directory: Path, environment: Mapping[str, str]) -> str:
    if not str(directory).isprintable() or str(directory).endswith(("\\", " ")):
        raise Error(f"systemd cannot use {str(directory)!r} as a working directory. Run this in another directory.")
    return _UNIT_HEADER + _UNIT_TEMPLATE.format(
        command=" ".join(_quote_word(word).replace("$", "$$") for word in command),
        directory=str(directory).replace("%", "%%"),
        environment="\n".join(f"Environment={_quote_word(f'{name}={value}')}" for name, value in environment.items()),
    )


def _install_unit(unit_path: Path, arguments: list[str]) -> None:
    program = [sys.executable, "-P", "-m", "hotseat.cli"]
    if subprocess.run([*program, "check", *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode:
        raise Error("The unit was not installed, because `hotseat check` rejected its arguments.")
    environment = {name: os.environ[name] for name in sorted(os.environ) if _VARIABLE_PATTERN.fullmatch(name)}
    unit_text = format_unit([*program, "serve", *arguments], Path.cwd(), environment)
    unit_path.parent.mkdir(parents=True, exist_ok=True)
    unit_path.touch(0o600)  # the arguments and the variables may contain keys
    unit_path.write_text(unit_text, encoding="utf-8")
    print(f"Wrote {unit_path}.")
    for command in (["daemon-reload"], ["enable", UNIT_NAME], ["restart", UNIT_NAME]):
        _run_systemctl(*command)
    print("Started it. Read its log with `journalctl --user -fu hotseat`.")
    print("To keep it running while you are logged out, run `loginctl enable-linger`.")


def _uninstall_unit(unit_path: Path) -> None:
    if not unit_path.exists():
        print(f"{unit_path} is not installed.")
        return
    _run_systemctl("disable", "--now", UNIT_NAME)
    unit_path.unlink()
    _run_systemctl("daemon-reload")
    print(f"Stopped the service, and removed {unit_path}.")


def _run_systemctl(*arguments: str) -> None:
    if subprocess.run(["systemctl", "--user", *arguments]).returncode:
        raise Error(f"`systemctl --user {' '.join(arguments)}` failed. It requires a login session with systemd.")


def _quote_word(word: str) -> str:
    """Quote `word` by the rules of systemd.syntax(7), and escape its specifiers."""
    escaped = re.sub(r'[\\"\x00-\x1f\x7f]', lambda match: f"\\x{ord(match[0]):02x}", word)
    return f'"{escaped.replace("%", "%%")}"'

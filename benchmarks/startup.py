"""The time that a new process takes to import hotseat, compared with one that imports only asyncio.

Each time includes interpreter startup. The commands are interleaved, and each ratio is the median over the rounds.
"""

import compileall
import sys
from functools import partial

import hotseat
from benchmarks.measuring import print_comparison, print_header, run_interleaved, time_command_ms

ROUND_COUNT = 21
CASES = {
    "import hotseat": (["-c", "import hotseat"], "at most 3"),
    "from hotseat import Pool": (["-c", "from hotseat import Pool"], ""),
    "from hotseat import ProcessPool": (["-c", "from hotseat import ProcessPool"], ""),
    "from hotseat import connect": (["-c", "from hotseat import connect"], ""),
    "hotseat --help": (["-m", "hotseat.cli", "--help"], "no noticeable delay"),
}


def main():
    compileall.compile_dir(hotseat.__path__[0], quiet=1)  # as an installation does
    commands = [["-c", "import asyncio"], *(arguments for arguments, _ in CASES.values())]
    measurements = (partial(time_command_ms, sys.executable, *command) for command in commands)
    baseline_ms, *case_samples_ms = run_interleaved(ROUND_COUNT, *measurements)
    print_header()
    for (title, (_, goal)), samples_ms in zip(CASES.items(), case_samples_ms, strict=True):
        print_comparison(f"`{title}`", samples_ms, baseline_ms, "`import asyncio`", "ms", goal)


if __name__ == "__main__":
    main()

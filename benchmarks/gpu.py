"""Runs the GPU tests and benchmarks within 9 minutes, highest risk first. It needs an idle NVIDIA GPU, and no download.

Each step is a subprocess that prints its results unbuffered. A step that fails or times out does not stop the others.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

REPOSITORY = Path(__file__).parents[1]


class Step(NamedTuple):
    arguments: str  # of the Python interpreter
    timeout_s: int


STEPS = {
    "tests": Step("-m pytest tests/gpu -v --tb=short --timeout=75 --durations=5", 165),
    "streaming": Step("-m benchmarks.streaming", 75),
    "weights": Step("-m benchmarks.weights 6 1", 100),
    "servers": Step("-m benchmarks.gpu_servers", 120),
    "sizes": Step("-m benchmarks.gpu_sizes", 75),
}


def kill_process_tree(pid):
    """Servers run in their own sessions, so a signal to the process group would leave them on the GPU."""
    root = psutil.Process(pid)
    processes = [root, *root.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=2)


def run_step(step):
    """Return "passed", or a description of the failure."""
    python_path = os.pathsep.join(filter(None, [str(REPOSITORY / "src"), os.environ.get("PYTHONPATH")]))
    # The parent owns the temporary directory, so that a killed step leaves no model files.
    with tempfile.TemporaryDirectory() as directory:
        overrides = {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "TMPDIR": directory}
        process = subprocess.Popen(
            [sys.executable, *step.arguments.split()], cwd=REPOSITORY, env=os.environ | overrides
        )
        try:
            exit_code = process.wait(step.timeout_s)
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            if process.returncode is None:
                kill_process_tree(process.pid)
    return f"failed with exit code {exit_code}" if exit_code else "passed"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)} (default: all)")
    parser.add_argument("--timeout", type=int, metavar="SECONDS", help="replaces the timeout of each step")
    options = parser.parse_args()
    if unknown_steps := [name for name in options.steps if name not in STEPS]:
        parser.error(f"unknown step {unknown_steps[0]!r}. Choose from {', '.join(STEPS)}.")
    # Without this check, a machine with no GPU would skip every test and report success.
    try:
        subprocess.run(["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"This command requires an NVIDIA GPU and its driver, but nvidia-smi failed: {error}")

    results = {}
    for name in options.steps or STEPS:
        print(f"\n## {name}\n", flush=True)
        start_s = time.monotonic()
        results[name] = run_step(STEPS[name]._replace(timeout_s=options.timeout or STEPS[name].timeout_s))
        print(f"\n{name}: {results[name]} after {time.monotonic() - start_s:.0f} s", flush=True)
    if failures := [f"{name} {result}" for name, result in results.items() if result != "passed"]:
        sys.exit("; ".join(failures))


if __name__ == "__main__":
    main()

"""Runs the benchmarks sequentially, and prints their tables as Markdown. Use an idle machine.

Each also runs alone, as `python -m benchmarks.NAME`. Its module docstring describes its method.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

DIRECTORY = Path(__file__).parent
# `gpu` is another runner, and the others are libraries.
SUPPORT_MODULES = {"gpu", "gpu_models", "measuring", "workloads"}
NAMES = sorted({path.stem for path in DIRECTORY.glob("[a-z]*.py")} - SUPPORT_MODULES)
GPU_CHECK = "import torch, transformers; assert torch.cuda.is_available()"


def can_run_code(code):
    """Run `code` in a subprocess, so that this process holds no GPU memory while a benchmark runs."""
    return not subprocess.run([sys.executable, "-c", code], capture_output=True).returncode


def get_skip_reason(name, is_explicit):
    match name:
        case "soak" if not is_explicit:
            return "it takes 20 minutes, so it runs only when named"
        case "weights" | "streaming" | "gpu_servers" | "gpu_sizes" if not can_run_code(GPU_CHECK):
            return "it requires a GPU, torch and transformers"
        case "swaps" | "router" if not shutil.which("llama-server"):
            return "it requires llama-server on the PATH"
        case "warm_start" if sys.platform != "linux" or not can_run_code("import torch, transformers"):
            return "it requires Linux, torch and transformers"
        case "cluster" if not can_run_code("import ray.serve"):
            return 'it requires Ray Serve (`pip install "ray[serve]"`)'
        case "cluster":
            from tests.support.ray_cluster import get_isolation_error

            return (error := get_isolation_error()) and f"Ray requires a loopback-only network namespace: {error}"
    return None


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: all but soak)")
    names, failed_names = parser.parse_args().names, []
    if unknown_names := [name for name in names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown_names[0]!r}. Choose from {', '.join(NAMES)}.")
    for name in names or NAMES:
        print(f"## {name}\n", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        if skip_reason := get_skip_reason(name, is_explicit=bool(names)):
            print(f"Skipped: {skip_reason}.")
        elif subprocess.run(command, cwd=DIRECTORY.parent).returncode:
            failed_names.append(name)
        print(flush=True)
    if failed_names:
        sys.exit(f"Failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()

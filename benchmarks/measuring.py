"""Helpers shared by the benchmarks: interleaved rounds, timers and Markdown tables."""

import subprocess
import time
from statistics import median

import psutil


def run_interleaved(round_count, *measurements):
    """Call every measurement once per round, after one warm-up round, and return the samples of each.

    Interleaving spreads the machine's background load equally over the measurements.
    """
    rounds = [[measure() for measure in measurements] for _ in range(round_count + 1)]
    return list(zip(*rounds[1:], strict=True))


def compute_median_ratio(samples, baseline_samples):
    return median(sample / baseline for sample, baseline in zip(samples, baseline_samples, strict=True))


def get_cpu_time_s(process):
    cpu_times = psutil.Process(process.pid).cpu_times()
    return cpu_times.user + cpu_times.system


def time_command_ms(*command):
    started_at_s = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return (time.perf_counter() - started_at_s) * 1000


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    titles = titles or ("metric", "hotseat", "baseline", "ratio", "goal")
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_comparison(metric, samples, baseline_samples, baseline_name, unit, goal=""):
    """Print a row with the median of `samples`, the median of `baseline_samples`, and their median ratio."""
    medians = f"{median(samples):,.0f} {unit}", f"{median(baseline_samples):,.0f} {unit} ({baseline_name})"
    print_row(metric, *medians, f"{compute_median_ratio(samples, baseline_samples):.2f}", goal)

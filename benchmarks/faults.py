"""Runs the core's fault simulator over many seeds, and prints each one that violates an invariant.

    python -m benchmarks.faults [FIRST_SEED [SEED_COUNT]]

Odd seeds add nested requests, multi-model requests and preemption, and every third seed adds elastic models.
A seed takes about 0.2 s.
"""

import gc
import logging
import random
import sys

from benchmarks.measuring import print_header, print_row
from tests.core.fault_simulator import FaultSimulator, run_random_faults


def main():
    logging.disable()
    gc.set_threshold(100_000)
    FaultSimulator.checks_wait_reasons = False  # it takes a fifth of the time, and tests/core covers it
    first_seed = int(sys.argv[1]) if sys.argv[1:] else random.randrange(10**9)
    seed_count = int(sys.argv[2]) if sys.argv[2:] else 500
    failure_count = 0
    for seed in range(first_seed, first_seed + seed_count):
        try:
            run_random_faults(seed, has_dependencies=seed % 2 == 1, has_elastic_models=seed % 3 == 0).check_liveness()
        except AssertionError as error:
            failure_count += 1
            print(f"seed {seed}: {str(error).partition('\n')[0]}", flush=True)
    print_header("first seed", "seeds", "failures")
    print_row(first_seed, f"{seed_count:,}", failure_count)
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()

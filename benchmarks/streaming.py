"""Runs a model of 1.75 times the budget: hotseat.Pool against diffusers' group offloading, accelerate and mmgp.

    python -m benchmarks.streaming [GIGABYTES]

The model is a Llama with random bfloat16 weights, and a pass is over 128 tokens (short) or 8,192 (long). Figures are
medians of consecutive passes, after a warm-up. The limit is the larger of the resident model's time and the time to
copy the bytes that hotseat streams from page-locked memory. Each peer may keep as many bytes of weights on the device
as hotseat does, and each row shows the peak that torch's allocator measured. Hotseat's results must equal the resident
model's, bit for bit, and its peak must be within the budget.

mmgp (`pip install mmgp`) runs last, as it leaves its hooks behind. Without a GPU there is a small model and no peers.
"""

import contextlib
import gc
import statistics
import sys
import timeit
import traceback
from typing import NamedTuple
from unittest import mock

import torch

import hotseat
from benchmarks.measuring import print_header, print_row
from benchmarks.weights import DEVICE, HAS_GPU, TOKEN_COUNTS, build_llama, measure_pinned_rate, run_forward
from hotseat.weights.blocks import WeightBlock

MODEL_TO_BUDGET_RATIO = 1.75


class PassResult(NamedTuple):
    duration_s: float
    peak_bytes: int


def count_bytes(module):
    return sum(parameter.nbytes for parameter in module.parameters())


def get_allocated_bytes():
    return torch.cuda.memory_allocated() if HAS_GPU else 0


def measure_pass(model, length, pass_count, initial_bytes):
    run_forward(model, length)
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    duration_s = statistics.median(timeit.repeat(lambda: run_forward(model, length), number=1, repeat=pass_count))
    return PassResult(duration_s, torch.cuda.max_memory_allocated() - initial_bytes if HAS_GPU else 0)


def measure_streamed_bytes(model, length):
    """Return the output of one pass, and the bytes that it uploads."""
    sizes = []

    def record_upload(block, buffer, upload=WeightBlock.upload):
        sizes.append(block.size_bytes)
        upload(block, buffer)

    with mock.patch.object(WeightBlock, "upload", record_upload):
        return run_forward(model, length), sum(sizes)


def apply_group_offloading(model, weight_bytes):
    """Offload evenly spaced layers, with a stream and prefetching, and leave the rest on the device."""
    from diffusers.hooks import apply_group_offloading

    layers = model.model.layers
    # Two offloaded layers are on the device at a time.
    offloaded_count = min(len(layers), 2 - (weight_bytes - count_bytes(model)) // count_bytes(layers[0]))
    offloaded = [layers[index * len(layers) // offloaded_count] for index in range(offloaded_count)]
    container = torch.nn.Module()
    container.layers, container.forward = torch.nn.ModuleList(offloaded).cpu(), model.forward
    options = {"use_stream": HAS_GPU, "record_stream": HAS_GPU}
    apply_group_offloading(container, DEVICE, offload_type="block_level", num_blocks_per_group=1, **options)
    return container


def apply_accelerate(model, weight_bytes):
    from accelerate import dispatch_model, infer_auto_device_map

    max_memory = {0: weight_bytes, "cpu": 2 * count_bytes(model)}
    device_map = infer_auto_device_map(model.cpu(), max_memory, no_split_module_classes=["LlamaDecoderLayer"])
    return dispatch_model(model, device_map)


def apply_mmgp(model, weight_bytes):
    from mmgp import offload

    options = {"pinnedMemory": True, "quantizeTransformer": False, "asyncTransfers": True, "verboseLevel": 0}
    with contextlib.redirect_stdout(sys.stderr):
        offload.all({"transformer": model.cpu()}, budgets={"transformer": weight_bytes >> 20}, **options)
    return model


PEERS = {"group offloading": apply_group_offloading, "accelerate": apply_accelerate, "mmgp": apply_mmgp}


def format_result(result):
    return f"{result.duration_s * 1e3:,.0f} ms" + (f", peak {result.peak_bytes / 1e9:.2f} GB" if HAS_GPU else "")


def measure_pool(gigabytes):
    """Print hotseat's rows. Return its results, their limits, and the bytes of weights that it keeps on the device."""
    model = build_llama(gigabytes, seed=0)
    size_bytes, results, limits_s = count_bytes(model), {}, {}
    budget_bytes = int(size_bytes / MODEL_TO_BUDGET_RATIO)
    expected = {length: run_forward(model, length) for length in TOKEN_COUNTS}
    resident = {length: measure_pass(model, length, 3, 0) for length in TOKEN_COUNTS}
    pinned_rate = measure_pinned_rate() if HAS_GPU else float("inf")
    with hotseat.Pool(budget_bytes, device=DEVICE) as pool:
        pool.add("model", model)
        initial_bytes = get_allocated_bytes()
        pool.submit("model", run_forward, "long").result()  # the pool learns the activation peak
        with pool.use("model"):
            weight_bytes = get_allocated_bytes() - initial_bytes
            for length in TOKEN_COUNTS:
                result = results[length] = measure_pass(model, length, 7, initial_bytes)
                output, streamed_bytes = measure_streamed_bytes(model, length)
                limits_s[length] = limit_s = max(resident[length].duration_s, streamed_bytes / pinned_rate)
                print_row(
                    f"{size_bytes / 1e9:.2g} GB in {budget_bytes / 1e9:.2g} GB, {length}",
                    f"{format_result(result)}, {streamed_bytes / 1e9:.2g} GB streamed",
                    f"limit {limit_s * 1e3:,.0f} ms (resident {resident[length].duration_s * 1e3:,.0f} ms)",
                    f"{result.duration_s / limit_s - 1:.0%} over",
                    "10%" * HAS_GPU,
                )
                assert torch.equal(output, expected[length]), f"the {length} pass's output changed"
                assert result.peak_bytes <= budget_bytes, f"the {length} pass exceeded the budget"
    return results, limits_s, weight_bytes


def compare_with_peer(name, gigabytes, results, limits_s, weight_bytes):
    gc.collect()
    initial_bytes = get_allocated_bytes()
    model = PEERS[name](build_llama(gigabytes, seed=0), weight_bytes)
    for length, result in results.items():
        peer = measure_pass(model, length, 3, initial_bytes)
        ratio, max_ratio = peer.duration_s / result.duration_s, peer.duration_s / limits_s[length]
        goal = "2x" if max_ratio >= 2 else f"the limit allows {max_ratio:.2f}x"
        print_row(length, format_result(result), f"{name} {format_result(peer)}", f"{ratio:.2f}x", goal)


def main():
    print(f"{torch.cuda.get_device_name() if HAS_GPU else 'CPU'}, torch {torch.__version__}\n")
    print_header()
    gigabytes = float(sys.argv[1]) if sys.argv[1:] else 6 if HAS_GPU else 0.05
    measurements, failed_peers = measure_pool(gigabytes), []
    for name in PEERS if HAS_GPU else ():
        try:
            compare_with_peer(name, gigabytes, *measurements)
        except ModuleNotFoundError as error:
            print(f"{name} is skipped: {error}", file=sys.stderr)
        except Exception:
            traceback.print_exc()
            failed_peers.append(name)
    if failed_peers:
        sys.exit(f"Failed: {', '.join(failed_peers)}")


if __name__ == "__main__":
    main()

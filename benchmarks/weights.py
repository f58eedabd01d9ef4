"""Two torch models that take turns on one GPU: hotseat.Pool beside `.to()`, diffusers' ComponentsManager and mmgp.

    python -m benchmarks.weights [GIGABYTES ...]

The models are Llamas with random bfloat16 weights. A request asks for the model that did not run last, and makes one
pass over 128 tokens (short) or 8,192 (long). It is timed until the result is on the host and the model is released.
Hotseat's results must equal the resident model's, bit for bit. Figures are medians after a warm-up, but from 3 GB up
`.to()` and ComponentsManager are timed once for each length. Hotseat gets a budget of 1 model, with which a swap
transfers every weight, and of 1.7 models; the peers hold one whole model at either. A rate is one model's bytes over
all the time spent in `use` at a budget of 1, beside one copy from page-locked memory: for a load into free memory, and
for a swap, which evicts first. The two models have one architecture, so the second reuses the first's device buffers.
For the rate between different architectures, where it cannot, one model is narrower.

mmgp (`pip install mmgp`) runs last, as it leaves its hooks behind. Without a GPU there are small models and no peers.
"""

import contextlib
import statistics
import sys
import threading
import time
import timeit
import traceback

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import hotseat

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
TOKENS = {"short": 128, "long": 8192} if GPU else {"short": 2, "long": 16}
TURNS = 10


def llama(gigabytes, seed, width_offset=0):
    width = width_offset + (4096 if gigabytes > 10 else 3072 if gigabytes > 3 else 1536 if GPU else 256)
    layer_bytes, vocabulary = 2 * 13 * width**2, 8 * width
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=width // 128,
        num_hidden_layers=round((gigabytes * 1e9 - 4 * vocabulary * width) / layer_bytes),
        vocab_size=vocabulary,
        max_position_embeddings=TOKENS["long"],
    )
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        return LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).eval()


def forward(model, length):
    tokens = torch.arange(TOKENS[length], device=DEVICE)[None]
    with torch.no_grad():
        return model(tokens, use_cache=False, logits_to_keep=1).logits.cpu()


class Trial:
    def __init__(self, gigabytes):
        self.slow_turns = 3 if gigabytes < 3 else 1  # a peer that copies both ways takes seconds
        self.models, self.expected, self.resident_s = {}, {}, {}
        for seed, name in enumerate("ab"):
            model = llama(gigabytes, seed)
            for length in TOKENS:
                self.expected[name, length] = forward(model, length)
                self.resident_s[length] = min(timeit.repeat(lambda: forward(model, length), number=1, repeat=3))  # noqa: B023
            self.models[name] = model.to("cpu")
        self.size_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))

    def take_turns(self, use, turns, warm_up, exact=False):
        """By length: the time to the result, and the part of it outside the pass."""
        medians, turn = {}, 0
        for length in TOKENS:
            times = []
            for _ in range(turns + warm_up):
                name, turn = "ab"[turn % 2], turn + 1
                start_s = time.perf_counter()
                with use(name) as model:
                    got_s = time.perf_counter()
                    result = forward(model, length)
                    pass_s = time.perf_counter() - got_s
                whole_s = time.perf_counter() - start_s
                times.append((whole_s, whole_s - pass_s))
                assert not exact or torch.equal(result, self.expected[name, length]), f"{name} gave another result"
            medians[length] = [statistics.median(column) for column in zip(*times[warm_up:], strict=True)]
        return medians

    def pool(self, models_in_budget):
        """The medians, and the time for a load that evicts nothing."""
        budget_bytes, loads_s = int(self.size_bytes * models_in_budget), []
        with hotseat.Pool(budget=budget_bytes, device=DEVICE) as pool:
            for name, model in self.models.items():
                pool.add(name, model)
            for _ in range(5):
                with pool.reserve(memory=budget_bytes):
                    start_s = time.perf_counter()
                with pool.use("b"):
                    loads_s.append(time.perf_counter() - start_s)
            return self.take_turns(pool.use, TURNS, warm_up=4, exact=True), statistics.median(loads_s)

    def plain_to(self):
        def use(name):
            self.models["b" if name == "a" else "a"].to("cpu")
            return contextlib.nullcontext(self.models[name].to(DEVICE))

        use("b")
        medians = self.take_turns(use, self.slow_turns, warm_up=0)
        self.models["b"].to("cpu")
        return medians

    def components_manager(self):
        from diffusers import ComponentsManager

        manager = ComponentsManager()
        for name, model in self.models.items():
            manager.add(name, model)
        torch.cuda.empty_cache()
        manager.enable_auto_cpu_offload(DEVICE, torch.cuda.mem_get_info()[0] - int(1.7 * self.size_bytes))
        forward(self.models["b"], "short")
        medians = self.take_turns(self.hooked, self.slow_turns, warm_up=0)
        manager.disable_auto_cpu_offload()
        return medians

    def mmgp(self):
        from mmgp import offload

        with contextlib.redirect_stdout(sys.stderr):
            mover = offload.all(self.models, pinnedMemory=True, quantizeTransformer=False, verboseLevel=0)
        medians = self.take_turns(self.hooked, TURNS // 2 + 1, warm_up=2)
        mover.release()
        torch.set_default_device("cpu")
        return medians

    def hooked(self, name):
        return contextlib.nullcontext(self.models[name])


def measure_mixed_swap_rate(model, gigabytes):
    """Return the bytes per second of swaps between `model` and one of about its size with other tensor shapes."""
    models = {"wide": model, "narrow": llama(gigabytes, seed=2, width_offset=-128)}
    sizes = {name: sum(tensor.nbytes for tensor in (*m.parameters(), *m.buffers())) for name, m in models.items()}
    with hotseat.Pool(budget=max(sizes.values()), device=DEVICE) as pool:
        for name in models:
            pool.add(name, models[name])

        def swap_both_ways():
            for name in models:
                with pool.use(name):
                    pass

        return 2 * min(sizes.values()) / statistics.median(timeit.repeat(swap_both_ways, number=1, repeat=TURNS)[2:])


def pinned_rate():
    host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    device = host.to(DEVICE)
    return len(host) / min(timeit.repeat(lambda: device.copy_(host), number=1, repeat=5))


def resident_use():
    """The seconds for `use` of a resident torch model, and for a semaphore."""

    def cost_s(context):
        def once():
            with context():
                pass

        return min(timeit.repeat(once, number=5000, repeat=7)) / 5000

    semaphore = threading.Semaphore()
    with hotseat.Pool(budget="1GiB", device=DEVICE) as pool:
        pool.add("a", torch.nn.Linear(8, 8))
        return cost_s(lambda: pool.use("a")), cost_s(lambda: semaphore)


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def report_peer(size, medians_by_budget, peer, peer_medians):
    for budget, (medians, _) in medians_by_budget.items():
        for length, (our_s, _) in medians.items():
            goals = {".to()": "20x", "mmgp": "2x" if length == "long" else "5x" if budget == 1.7 else "3x"}
            peer_s = peer_medians[length][0]
            times = f"{our_s * 1e3:.0f} ms", f"{peer} {peer_s * 1e3:,.0f} ms"
            row(f"{size}, {length}, budget {budget}", *times, f"{peer_s / our_s:.2f}x", goals.get(peer, ""))


def compare(gigabytes):
    """Print the rows for one model size, and return the names of the peers that raised an exception."""
    trial = Trial(gigabytes)
    size = f"{trial.size_bytes / 1e9:.2g} GB"
    ours = {budget: trial.pool(budget) for budget in (1, 1.7)}
    report_peer(size, ours, "resident", {length: [seconds] for length, seconds in trial.resident_s.items()})
    failed_peers = []
    if GPU:
        most, (medians, load_s) = pinned_rate(), ours[1]
        for kind, rate in (
            ("load", trial.size_bytes / load_s),
            ("swap", trial.size_bytes / medians["short"][1]),
            ("swap between architectures", measure_mixed_swap_rate(trial.models["a"], gigabytes)),
        ):
            rates = f"{rate / 1e9:.1f} GB/s", f"pinned {most / 1e9:.1f} GB/s"
            row(f"{size}, rate of a {kind}", *rates, f"{rate / most:.0%}", "90%")
        runs = {".to()": trial.plain_to, "ComponentsManager": trial.components_manager, "mmgp": trial.mmgp}
        for name, run in runs.items():
            try:
                report_peer(size, ours, name, run())
            except ModuleNotFoundError as error:
                print(f"{name} is skipped: {error}", file=sys.stderr)
            except Exception:
                traceback.print_exc()
                failed_peers.append(name)
    return failed_peers


def main():
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}, torch {torch.__version__}\n")
    row("figure", "ours", "peer", "ratio", "goal")
    row(*["---"] * 5)
    our_s, their_s = resident_use()
    row(
        "`use` of a resident model",
        f"{our_s * 1e6:.1f} µs",
        f"Semaphore {their_s * 1e6:.2f} µs",
        f"{our_s / their_s:.1f}x the cost",
        "at most 50 µs",
    )
    sizes_gb = map(float, sys.argv[1:] or ((6, 1, 14) if GPU else (0.05,)))
    if failed_peers := [peer for gigabytes in sizes_gb for peer in compare(gigabytes)]:
        sys.exit(f"Failed: {', '.join(failed_peers)}")


if __name__ == "__main__":
    main()

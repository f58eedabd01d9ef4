"""Measures the GPU memory and the RAM that process trees use."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from hotseat.core import RAM
from hotseat.memory.gpus import Gpu
from hotseat.system.ram import ResidentMemory, get_host_ram, measure_resident_memory

RELEASE_TIMEOUT_S = 10
NOISE_BYTES = 16 << 20


@dataclass(eq=False)
class MemoryAccount:
    """The memory usage of one process tree. Its owner sets the first group of fields, and the meter the second."""

    list_processes: Callable[[], Sequence[psutil.Process]]
    devices: Collection[str] = ()  # the GPUs that it is restricted to; empty: any
    is_delegated: bool = False  # its work is done by processes outside the tree, such as a container's
    activity: int = 0  # 0: idle; an unattributed change in GPU usage is charged to the most active accounts

    gpu_bytes: dict[str, int] = field(default_factory=dict)
    ram: ResidentMemory = field(default=ResidentMemory(0, 0))
    gpu_pids: list[int] = field(default_factory=list)
    is_exact: bool = True  # False: its transition overlapped another's, and the change was split evenly
    is_in_transition: bool = False
    is_closing: bool = False
    is_listed_by_nvml: bool = False  # NVML has reported one of its processes
    delegated_ram_bytes: int = 0
    # The last measured usage of each GPU, minus that of the other accounts.
    net_used_bytes: dict[str, int] = field(default_factory=dict)


class _UnattributedUsage(NamedTuple):
    hidden_bytes: int  # not used by any process that is visible in this PID namespace
    unaccounted_bytes: int  # not used by any process of an account


class ProcessMeter:
    """Measures accounts. Its methods block, and are thread-safe.

    If NVML reports none of an account's processes, the account is charged with the change in the GPU's usage while it
    is in transition or active.
    """

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self.gpus = gpus
        self._accounts: list[MemoryAccount] = []
        self._unattributed_usage: dict[str, _UnattributedUsage] = {}
        self._lock = threading.RLock()

    def begin_transition(self, account: MemoryAccount) -> None:
        """Take a baseline before a load, an offload or a restore. The first call opens the account."""
        with self._lock:
            self._measure_gpus()
            if account not in self._accounts and not account.is_closing:
                self._accounts.append(account)
            account.is_in_transition = True
            account.delegated_ram_bytes -= get_host_ram().used_bytes

    def end_transition(self, account: MemoryAccount) -> None:
        """Measure `account` after a transition that succeeded."""
        with self._lock:
            account.delegated_ram_bytes += get_host_ram().used_bytes
            self.measure_accounts([account])
            account.is_in_transition = False

    def measure_accounts(self, accounts: Iterable[MemoryAccount] | None = None) -> None:
        """Measure the GPU memory of all accounts, and the RAM of `accounts` (default: all)."""
        with self._lock:
            self._measure_gpus()
            for account in self._accounts if accounts is None else accounts:
                if not account.is_delegated:
                    account.ram = measure_resident_memory(account.list_processes())
                elif account.is_in_transition:
                    ram_bytes = max(0, account.delegated_ram_bytes)
                    account.ram = ResidentMemory(ram_bytes, ram_bytes)

    def get_own_usage(self) -> dict[str, int] | None:
        """Return the totals for `CapacityTracker.refresh_usage`. None: a transition makes them inconsistent."""
        accounts = list(self._accounts)
        if any(account.is_in_transition for account in accounts):
            return None
        usage = {gpu.name: sum(account.gpu_bytes.get(gpu.name, 0) for account in accounts) for gpu in self.gpus}
        unified_bytes = sum(usage[gpu.name] for gpu in self.gpus if not gpu.total_bytes)  # it is taken from the RAM
        return {**usage, RAM: unified_bytes + sum(account.ram.private_bytes for account in accounts)}

    def close_account(self, account: MemoryAccount, stop: Callable[[], object]) -> bool:
        """Call `stop`, and return whether the GPUs released the account's memory in time. That can take seconds."""
        with self._lock:
            self._measure_gpus()
            account.is_in_transition = account.is_closing = True
            thresholds = {
                name: account.net_used_bytes[name] - size_bytes + max(size_bytes // 20, NOISE_BYTES)
                for name, size_bytes in account.gpu_bytes.items()
                if size_bytes > NOISE_BYTES
            }
        try:
            stop()
            deadline_s = time.monotonic() + RELEASE_TIMEOUT_S
            while True:
                self._measure_gpus()
                is_released = all(account.net_used_bytes[name] <= max_bytes for name, max_bytes in thresholds.items())
                if is_released or time.monotonic() > deadline_s:
                    return is_released
                time.sleep(0.01)
        finally:
            with self._lock:
                self._accounts = [other for other in self._accounts if other is not account]

    def _measure_gpus(self) -> None:
        with self._lock:
            if not self.gpus:
                return
            account_pids = {
                account: {process.pid for process in account.list_processes()} for account in self._accounts
            }
            gpu_pids = {pid for gpu in self.gpus for pid in self._measure_gpu(gpu, account_pids)}
            for account, pids in account_pids.items():
                account.gpu_pids = sorted(pids & gpu_pids)

    def _measure_gpu(self, gpu: Gpu, account_pids: Mapping[MemoryAccount, set[int]]) -> Iterable[int]:
        """Update every account's usage of `gpu`, and return the process ids that NVML reports on it."""
        bytes_by_pid, used_bytes = (
            gpu.read_process_bytes(set[int]().union(*account_pids.values())),
            gpu.read_used_bytes(),
        )
        reported = {account: sum(bytes_by_pid.get(pid, 0) for pid in pids) for account, pids in account_pids.items()}
        unaccounted_bytes = used_bytes - sum(reported.values())
        for account, pids in account_pids.items():
            account.is_listed_by_nvml |= bool(reported[account])
            # A tree that has exited keeps its last values, from which `close_account` computes its thresholds.
            if pids or account.is_closing:
                account.net_used_bytes[gpu.name] = unaccounted_bytes + reported[account]
            if pids and account.is_listed_by_nvml:
                account.gpu_bytes[gpu.name] = reported[account]

        # A visible process cannot be an account's own process under another id, but it may be a container's.
        visible_bytes = sum(size_bytes for pid, size_bytes in bytes_by_pid.items() if psutil.pid_exists(pid))
        usage = _UnattributedUsage(used_bytes - visible_bytes, unaccounted_bytes)
        self._attribute_change(gpu.name, usage, account_pids)
        return bytes_by_pid

    def _attribute_change(
        self, gpu_name: str, usage: _UnattributedUsage, account_pids: Mapping[MemoryAccount, set[int]]
    ) -> None:
        """Split the change in `usage` among the accounts that NVML does not list and that most likely caused it."""
        previous = self._unattributed_usage.get(gpu_name, usage)
        self._unattributed_usage[gpu_name] = usage
        candidates = [
            account
            for account in account_pids
            if not account.is_listed_by_nvml and (not account.devices or gpu_name in account.devices)
        ]
        max_activity = max((account.activity for account in candidates), default=0)
        in_transition = [account for account in candidates if account.is_in_transition]
        charged = in_transition or [account for account in candidates if account.activity == max_activity > 0]
        for account in charged:
            if account.is_delegated:
                change_bytes = usage.unaccounted_bytes - previous.unaccounted_bytes
            else:
                change_bytes = usage.hidden_bytes - previous.hidden_bytes
            if account_pids[account]:
                account.gpu_bytes[gpu_name] = max(0, account.gpu_bytes.get(gpu_name, 0) + change_bytes // len(charged))
            account.is_exact &= len(charged) == 1 or not account.is_in_transition or abs(change_bytes) < NOISE_BYTES

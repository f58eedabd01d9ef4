import subprocess
import sys

import psutil
import pytest

from hotseat.system import ram

MIB = 1 << 20


@pytest.mark.parametrize(
    "membership, cgroup_path, file_names",
    [
        ("0::/pod/box", "pod", ("memory.max", "memory.current", "")),
        ("0::/not/mounted/here", "", ("memory.max", "memory.current", "")),
        ("4:memory:/box\n0::/", "memory/box", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
)
def test_cgroup_limit_applies_and_page_cache_is_free(tmp_path, monkeypatch, membership, cgroup_path, file_names):
    limit_name, usage_name, stat_prefix = file_names
    (tmp_path / "pod/box").mkdir(parents=True)
    (tmp_path / "pod/box/memory.max").write_text("max\n")
    (directory := tmp_path / cgroup_path).mkdir(parents=True, exist_ok=True)
    (directory / limit_name).write_text(f"{100 * MIB}\n")
    (directory / usage_name).write_text(f"{99 * MIB}\n")
    stats = f"{stat_prefix}active_file {30 * MIB}\n{stat_prefix}inactive_file {50 * MIB}\n"
    (directory / "memory.stat").write_text(stats)
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(ram, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(ram, "CGROUP_ROOT", tmp_path)
    assert ram.get_host_ram() == (100 * MIB, 19 * MIB)


def test_resident_memory_includes_mapped_files_and_counts_forked_pages_once(tmp_path):
    (weights_path := tmp_path / "weights").write_bytes(bytes(64 * MIB))
    script = """if True:
        import mmap, os, sys
        mapped = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, access=mmap.ACCESS_READ)
        mapped.find(b"x")
        private = b"x" * (50 << 20)
        pinned = mmap.mmap(-1, 50 << 20)  # shared memory is not page cache
        pinned.write(private)
        if not os.fork():
            print(flush=True)
        sys.stdin.read()
    """
    argv = [sys.executable, "-c", script, weights_path]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        process = psutil.Process(parent.pid)
        memory = ram.measure_resident_memory([process, *process.children()])
    assert 164 < memory.total_bytes / MIB < 200 and 100 < memory.private_bytes / MIB < 130

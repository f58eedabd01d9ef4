"""NVML and the driver's checkpoint calls, through a real gateway. They need a GPU that nothing else is using."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hotseat.memory import Capacity
from hotseat.system import checkpoint
from tests.support.fake_gpu import ask, size_mib, states, status
from tests.support.gateway import free_port, is_running, serving, wait_until

GPUS = Capacity(None).gpus
pytestmark = pytest.mark.skipif(not GPUS, reason="needs an NVIDIA GPU")
SERVER = [sys.executable, str(Path(__file__).with_name("torch_server.py"))]
ONE_GPU = {"CUDA_VISIBLE_DEVICES": "0"}


def model(mib, load_s=0, **settings):
    script = f"{shlex.join(SERVER)} --mib {mib} --load-s {load_s} --port ${{PORT}}; true"
    return {"cmd": f"sh -c {shlex.quote(script)}", **settings}


def test_sizes_are_measured_and_another_program_is_given_room(tmp_path):
    total_mib = GPUS[0].total_bytes >> 20
    config = {"budget": "auto", "models": {"a": model(4096, suspend=False)}}
    with serving(tmp_path, config, env=ONE_GPU) as gateway:
        idle_bytes = GPUS[0].used_bytes()
        ask(gateway, "a")
        assert abs(size_mib(gateway, "a") - ((GPUS[0].used_bytes() - idle_bytes) >> 20)) < 64
        assert 4096 < size_mib(gateway, "a") < 4096 + 1024
        print(status(gateway)["devices"], size_mib(gateway, "a"))
        assert gateway.process.pid not in GPUS[0].processes()

        free_mib = total_mib - (GPUS[0].used_bytes() >> 20)
        with subprocess.Popen([*SERVER, "--mib", str(free_mib - 900), "--port", str(free_port())]) as game:
            try:
                wait_until(lambda: states(gateway)["a"] == "unloaded", 30)
            finally:
                game.kill()


def test_a_load_that_runs_out_of_memory_is_given_more_room(tmp_path):
    mib = int(GPUS[0].total_bytes * 0.6) >> 20
    models = {"a": model(mib, suspend=False), "b": model(mib + 64, memory="1GiB")}
    with serving(tmp_path, {"budget": "auto", "models": models}, env=ONE_GPU) as gateway:
        ask(gateway, "a", "b")
        assert "out of memory" in gateway.output()
        assert states(gateway) == {"a": "unloaded", "b": "ready"} and size_mib(gateway, "b") > mib


@pytest.mark.skipif(not checkpoint.supported(), reason="the driver has no checkpoint calls")
def test_a_slow_starter_is_suspended_and_comes_back_the_same(tmp_path):
    models = {"a": model(6016, load_s=6), "b": model(6080, load_s=6)}
    with serving(tmp_path, {"budget": "10GiB", "models": models}, env=ONE_GPU) as gateway:
        first = [ask(gateway, name) for name in "ab"]
        assert states(gateway) == {"a": "parked", "b": "ready"}
        assert list(GPUS[0].processes()) == [first[1]["pid"]]
        print(status(gateway)["limits"])
        assert [ask(gateway, name) for name in "abab"] == first * 2
    assert not any(is_running(answer["pid"]) for answer in first)
    print((tmp_path / "state" / "learned-v1.json").read_text())

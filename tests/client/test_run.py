import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

import hotseat
from tests.support.gateway import HOTSEAT, RunningGateway, find_free_port, is_process_running, run_gateway, wait_until
from tests.support.gguf import get_smollm_path, needs_llama_server
from tests.support.pools import TIMEOUT_S, run_in_background

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses a shell, signals and a terminal")


@contextlib.contextmanager
def start_hotseat_run(url, *arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*HOTSEAT, "run", "--url", url, *arguments], text=True, **(pipes | options)) as process:
        try:
            yield process
        finally:
            process.kill()


def test_run_reports_its_wait_and_forwards_input_output_and_exit_status(gateway):
    with start_hotseat_run(gateway.url, "--label", "First", "--", "sh", "-c", "echo in; cat; exit 7") as first:
        assert first.stdout.readline() == "in\n"
        with start_hotseat_run(gateway.url, "--memory", "1GiB", "echo", "--memory") as second:
            assert "First" in second.stderr.readline()
            assert first.communicate("hello")[0] == "hello"
            assert second.communicate()[0] == "--memory\n"
    assert (first.returncode, second.returncode) == (7, 0)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_is_forwarded_and_ends_both_processes(gateway, signal_number):
    with start_hotseat_run(
        gateway.url, "--exclusive", "sh", "-c", "echo in; exec sleep 60", start_new_session=True
    ) as run:
        run.stdout.readline()
        run.send_signal(signal_number)
        assert run.wait(TIMEOUT_S) == -signal_number


def test_command_owns_the_terminal_and_gets_one_sigint(gateway):
    script = """
import os, signal, sys, time
interrupts, terminations = [], []
signal.signal(signal.SIGINT, lambda *_: interrupts.append(1))
signal.signal(signal.SIGTERM, lambda *_: terminations.append(1))
print("terminal", os.isatty(0), flush=True)
while not interrupts:
    time.sleep(0.01)
print("interrupted", flush=True)
while not terminations:
    time.sleep(0.01)
sys.exit(10 + len(interrupts))
"""
    master_fd, terminal_fd = os.openpty()

    def set_controlling_terminal():
        os.close(os.open(os.ttyname(terminal_fd), os.O_RDWR))

    options = {"stdin": terminal_fd, "start_new_session": True, "preexec_fn": set_controlling_terminal}
    with start_hotseat_run(gateway.url, "--exclusive", sys.executable, "-c", script, **options) as run:
        assert run.stdout.readline() == "terminal True\n"
        os.write(master_fd, b"\x03")
        assert run.stdout.readline() == "interrupted\n"
        run.terminate()  # signals are forwarded in order, so a duplicate SIGINT would arrive before this one
        assert run.wait(TIMEOUT_S) == 11
    os.close(master_fd)
    os.close(terminal_fd)


def test_killing_run_releases_the_reservation_and_kills_the_process_tree(gateway):
    with start_hotseat_run(gateway.url, "--memory", "8GiB", "sh", "-c", "sleep 120 & echo $$ $!; wait") as run:
        pids = [int(pid) for pid in run.stdout.readline().split()]
        run.kill()
        wait_until(lambda: not any(map(is_process_running, pids)) and not gateway.get_status()["leases"])


@pytest.mark.parametrize("block", ["if True", "with hotseat.connect().reserve(exclusive=True, timeout=30)"])
def test_command_can_yield_with_or_without_a_nested_reservation(gateway, block):
    script = f"""
import hotseat, time
{block}:
    print("in", flush=True)
    while not hotseat.give_way():
        time.sleep(0.01)
    input()  # so the request is served in the pause, or not at all
print("resumed")
"""
    with start_hotseat_run(gateway.url, "--exclusive", sys.executable, "-c", script) as run:
        assert run.stdout.readline() == "in\n"
        assert gateway.chat("small", headers={"X-Hotseat-Priority": "1"}).status_code == 200
        assert run.communicate("\n", TIMEOUT_S) == ("resumed\n", "")


def test_command_sees_only_its_granted_device(tmp_path):
    with (
        run_gateway(tmp_path, {"budget": {"cuda:0": "4GiB", "cuda:1": "12GiB"}}) as gateway,
        start_hotseat_run(
            gateway.url, "--memory", "8GiB", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; read _; exit 3"
        ) as run,
    ):
        assert run.stdout.readline() == "1\n"
        gateway.process.terminate()
        assert "continues to run" in run.stderr.readline()
        run.communicate("\n")
        assert run.returncode == 3


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [(["true"], 1, "hotseat serve"), (["no-such-command"], 127, "not found"), (["--memory", "x", "true"], 1, "size")],
)
def test_startup_error_names_its_cause(arguments, status, message):
    with start_hotseat_run(f"127.0.0.1:{find_free_port()}", *arguments) as run:
        error = run.communicate(timeout=TIMEOUT_S)[1]
    assert (run.returncode, message in error, "Traceback" in error) == (status, True, False)


@needs_llama_server
def test_run_evicts_an_idle_llama_server_which_reloads_for_the_next_request(tmp_path):
    model = {"cmd": f"llama-server -m {get_smollm_path('q8_0')} -c 512 --port ${{PORT}}", "memory": "1GiB"}
    with run_gateway(tmp_path, {"budget": "2GiB", "models": {"chat": model}}) as gateway:

        def get_answer():
            return gateway.chat("chat", max_tokens=4, temperature=0).json()["choices"][0]["message"]["content"]

        def list_servers():
            return [child for child in psutil.Process(gateway.process.pid).children() if "llama" in child.name()]

        answer = get_answer()
        assert answer and list_servers()
        with start_hotseat_run(gateway.url, "--memory", "1.5GiB", "sh", "-c", "echo in; cat") as run:
            run.stdout.readline()
            assert not list_servers()
            next_answer = run_in_background(get_answer)
            wait_until(lambda: gateway.get("/hotseat/status").json()["waiting"])
            run.communicate()
        assert next_answer.result(TIMEOUT_S) == answer


@pytest.mark.parametrize(("memory", "expected_gib"), [("2GiB", [2, 1, 2, 2]), ("all", [10, 1, 10, 10])])
def test_pool_in_the_command_is_limited_to_the_reservation(gateway, memory, expected_gib):
    script = (
        "import hotseat\nfor budget in 'auto', '1GiB', '99GiB', {'cpu': '99GiB'}:\n"
        "    print(hotseat.Pool(budget, device='cpu').status().devices[0].capacity_bytes >> 30)"
    )
    with start_hotseat_run(gateway.url, "--memory", memory, sys.executable, "-c", script) as run:
        assert list(map(int, run.communicate()[0].split())) == expected_gib


def test_reservation_is_renewed_before_a_restarted_gateway_grants_another(tmp_path):
    with contextlib.ExitStack() as stack:
        with run_gateway(tmp_path, {"budget": "10GiB"}) as first:
            run = stack.enter_context(start_hotseat_run(first.url, "--memory", "8GiB", "sh", "-c", "echo in; cat"))
            run.stdout.readline()
        assert "reserves again" in run.stderr.readline()
        second = RunningGateway(tmp_path, first.port)
        with second.run_process("serve", "--listen", f"127.0.0.1:{first.port}", "--budget", "10GiB"):
            with pytest.raises(TimeoutError, match="has reserved it"):
                hotseat.connect(second.url).reserve(memory="8GiB", timeout=0).acquire()
            run.communicate("")
            hotseat.connect(second.url).reserve(memory="8GiB", timeout=TIMEOUT_S).acquire().release()

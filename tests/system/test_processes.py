"""Starting and stopping servers, through a real gateway."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.fake_gpu import send_chats
from tests.support.gateway import (
    FAKE_SERVER,
    build_fake_model,
    find_free_port,
    is_process_running,
    run_gateway,
    wait_until,
)


def build_shell_model(script, **settings):
    return {"cmd": f"sh -c {shlex.quote(script)}", **settings}


def build_fixed_port_model(name, port, *flags):
    return {
        "cmd": build_fake_model(name, *flags)["cmd"].replace("${PORT}", str(port)),
        "proxy": f"http://localhost:{port}",
    }


def build_daemonizing_model(name, pid_file, **settings):
    """Return a model that also starts a daemon, which has its own parent and session and ignores SIGTERM."""
    daemon = f"(setsid sh -c 'trap \"\" TERM; echo $$ > {pid_file}; exec sleep 300' &)"
    return build_shell_model(
        f"{daemon}; {build_fake_model(name, '--ignore-sigterm', '--child')['cmd']}; true", **settings
    )


def get_tree_pids(gateway, pid_file):
    daemon_pid = int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))
    return {daemon_pid, *(event["pid"] for event in gateway.read_events())}


@contextlib.contextmanager
def run_unrelated_server(port):
    """Listen on `port` as an unrelated program that responds 200 to anything. Yield the requests received."""
    requests = []

    def accept_connections():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    if data := connection.recv(65536):
                        requests.append(data)
                        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")

    with socket.create_server(("127.0.0.1", port)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield requests
        listener.shutdown(socket.SHUT_RDWR)


def test_start_failure_names_its_cause(tmp_path):
    models = {
        "flag": build_shell_model(
            f"sleep 300 & {build_fake_model('flag', '--fail', 'unknown flag --ctz, key sk-secret')['cmd']}"
        ),
        "missing": {"cmd": "no-such-program --port ${PORT}"},
        "good": build_fake_model("good"),
    }
    config = {"models": models, "apiKeys": ["sk-secret"]}
    with run_gateway(tmp_path, config) as gateway:
        gateway.client.headers["Authorization"] = "Bearer sk-secret"
        message = gateway.chat("flag").json()["error"]["message"]
        assert "status 1" in message and "unknown flag --ctz" in message and "sk-secret" not in message
        assert "cannot run 'no-such-program'" in gateway.chat("missing").json()["error"]["message"]
        send_chats(gateway, "good")
        assert [event["model"] for event in gateway.read_events() if is_process_running(event["pid"])] == ["good"] * 3


def test_process_tree_exits_before_next_model_starts(tmp_path):
    pid_file = tmp_path / "daemon"
    models = {"a": build_daemonizing_model("a", pid_file, unloadTimeout=1), "b": build_fake_model("b")}
    with run_gateway(tmp_path, {"models": models}) as gateway:
        send_chats(gateway, "a")
        tree_pids = get_tree_pids(gateway, pid_file)
        requested_at_s = time.time()
        send_chats(gateway, "b")
        assert len(tree_pids) == 3 and not any(map(is_process_running, tree_pids))
        assert "a" in gateway.list_event_models("term")
        assert next(event["t"] for event in gateway.read_events() if event["model"] == "b") - requested_at_s >= 1


def test_no_process_outlives_killed_gateway(tmp_path):
    pid_file, stop_marker = tmp_path / "daemon", tmp_path / "stopped"
    model = build_daemonizing_model("a", pid_file, cmdStop=f"touch {stop_marker}")
    with run_gateway(tmp_path, {"models": {"a": model}}) as gateway:
        send_chats(gateway, "a")
        children = psutil.Process(gateway.process.pid).children()
        all_pids = get_tree_pids(gateway, pid_file) | {child.pid for child in children}
        # Killing hotseat's processes by name must not match the watchdog.
        (watchdog,) = [child for child in children if "-I" in child.cmdline()]
        assert "hotseat" not in " ".join(watchdog.cmdline()[1:])
        gateway.process.kill()
        wait_until(lambda: not any(map(is_process_running, all_pids)))
        assert stop_marker.exists()


def test_server_has_own_session_and_inherits_no_api_key(tmp_path):
    config = {"apiKeys": ["sk-gateway"], "models": {"a": build_fake_model("a", env=["OWN=on ${PORT}"])}}
    env = {"HOTSEAT_API_KEY": "sk-client", "LLAMA_API_KEY": "other,sk-gateway", "KEPT": "yes"}
    with run_gateway(tmp_path, config, env=env) as gateway:
        pid = send_chats(gateway, "a", headers={"Authorization": "Bearer sk-gateway"})["received"]["pid"]
        assert os.getsid(pid) != os.getsid(gateway.process.pid)
        server_env = psutil.Process(pid).environ()
        assert server_env["KEPT"] == "yes" and server_env["OWN"] == f"on {gateway.start_port}"
        assert "sk-gateway" not in str(server_env) and "sk-client" not in str(server_env)


def test_unrelated_listener_on_port_receives_no_request(tmp_path):
    port, late_port, start_marker = find_free_port(), find_free_port(), tmp_path / "started"
    late_model = build_shell_model(f"touch {start_marker}; sleep 300", proxy=f"http://127.0.0.1:{late_port}")
    with run_gateway(
        tmp_path,
        {"models": {"a": build_fake_model("a"), "fixed": build_fixed_port_model("fixed", port), "late": late_model}},
    ) as gateway:
        with run_unrelated_server(gateway.start_port) as requests:
            assert send_chats(gateway, "a")["model"] == "a"
        with run_unrelated_server(port) as fixed_requests:
            assert f"listens on port {port}" in gateway.chat("fixed").text
        with ThreadPoolExecutor() as executor:
            response_future = executor.submit(gateway.chat, "late")
            wait_until(start_marker.exists)
            with run_unrelated_server(late_port) as late_requests:
                assert f"listens on port {late_port}" in response_future.result().text
        assert requests == fixed_requests == late_requests == []


def test_delegated_server_is_used_and_stopped(tmp_path):
    port, start_marker, pid_file = find_free_port(), tmp_path / "started", tmp_path / "pid"
    stop_command = f"sh -c 'kill $(cat {pid_file}) ${{PID}}'"
    model = build_shell_model(
        f"touch {start_marker}; exec sleep 300",
        proxy=f"http://127.0.0.1:{port}",
        cmdStop=stop_command,
        unloadTimeout=300,
    )
    with run_gateway(tmp_path, {"models": {"container": model}}) as gateway, ThreadPoolExecutor() as executor:
        response_future = executor.submit(send_chats, gateway, "container")
        wait_until(start_marker.exists)
        container = subprocess.Popen([sys.executable, "-IS", FAKE_SERVER, "--name", "container", "--port", str(port)])
        try:
            pid_file.write_text(str(container.pid))
            assert response_future.result()["received"]["pid"] == container.pid
            gateway.get("/unload")
            assert container.wait(30) == 0
        finally:
            container.kill()


def test_models_on_same_fixed_port_are_not_colocated(tmp_path):
    port = find_free_port()
    with run_gateway(
        tmp_path, {"budget": "4GiB", "models": {name: build_fixed_port_model(name, port) for name in "ab"}}
    ) as gateway:
        assert [send_chats(gateway, name)["model"] for name in "abab"] == list("abab")


def test_killed_idle_server_is_detected_and_restarted(tmp_path):
    with run_gateway(tmp_path, {"models": {"a": build_fake_model("a", "--child", unloadTimeout=1)}}) as gateway:
        pid = send_chats(gateway, "a")["received"]["pid"]
        os.kill(pid, signal.SIGKILL)
        tree_pids = [event["pid"] for event in gateway.read_events()]
        wait_until(lambda: not gateway.get_states())
        assert not any(map(is_process_running, tree_pids))
        assert send_chats(gateway, "a")["received"]["pid"] != pid

"""A program that starts from a fork server behaves as it does after a normal start."""

import json
import logging
import os
import signal
import subprocess
import sys

import psutil
import pytest

from hotseat.system.fork_server import ImportPlanStore, WarmStarter, parse_python_command
from hotseat.system.processes import ProcessReaper
from tests.support.environments import VirtualEnvironment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="fork servers need Linux")

PRINT_IS_WARM = "import os, probe; print(probe.IMPORTER_PID != os.getpid())"
DESCRIBE_PROCESS = """
import json, os, signal, sys, noisy
print(json.dumps({
    "argv": sys.argv,
    "orig_argv": sys.orig_argv,
    "cmdline": open("/proc/self/cmdline").read(),
    "path": sys.path,
    "flags": str(sys.flags),
    "globals": {name: str(value) for name, value in globals().items() if name in ("__name__", "__file__")},
    "names": sorted(globals().keys() - {"__cached__"}),
    "environment": {name: value for name, value in os.environ.items() if not name.startswith("HOTSEAT_TREE")},
    "directory": os.getcwd(),
    "parent": os.getppid(),
    "is_session_leader": os.getsid(0) == os.getpid(),
    "descriptors": sorted(os.listdir("/proc/self/fd")),
    "signals": [str(signal.getsignal(number)) for number in range(1, 32)],
    "stdin": sys.stdin.read(),
}))
"""


@pytest.fixture(scope="module")
def reaper():
    reaper = ProcessReaper()
    yield reaper
    reaper.close()


@pytest.fixture
def venv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return VirtualEnvironment(tmp_path)


@pytest.fixture
def create_starter(reaper, venv, caplog):
    caplog.set_level(logging.INFO, "hotseat")
    starters = []

    def create_starter(*argv):
        program, store = parse_python_command(argv, os.environ), ImportPlanStore(venv.directory / "state")
        starters.append(WarmStarter(reaper, store, repr(argv), program, dict(os.environ), ["PORT"]))
        return starters[-1]

    yield create_starter
    for starter in starters:
        starter.stop_fork_server()


def run_program(starter, *arguments, port="1"):
    """Return the exit status, the output, and the variables that it set unexpectedly."""
    starter.discard_outdated_plan()
    starter.preload_modules()
    run = starter.start_process(arguments, {"PORT": port})
    with run.process.popen.stdout as pipe:
        output = pipe.read().decode().strip()
    status, variables = run.process.popen.wait(), starter.verify_start(run)
    run.process.stop(0)
    starter.finish_trace(run)
    return status, output, variables


def read_outputs(starter, run_count=2):
    return [run_program(starter, str(index), port=str(index))[1] for index in range(run_count)]


@pytest.mark.parametrize("entry_point", ["script", "module", "code", "shebang"])
def test_process_is_the_same_as_after_a_normal_start(venv, create_starter, entry_point):
    venv.install_module("noisy", "import os; os.environ['FROM_IMPORT'] = '1'; print('imported', flush=True)")
    script = venv.write_script("app/server.py", f"#!{venv.python} -u\n{DESCRIBE_PROCESS}")
    script.chmod(0o755)
    argv = {
        "script": [venv.python, "-O", "./app/server.py"],
        "module": [venv.python, "-W", "ignore", "-m", "app.server"],
        "code": [venv.python, "-I", "-c", DESCRIBE_PROCESS],
        "shebang": [str(script)],
    }[entry_point]
    options = {"stdin": subprocess.DEVNULL, "env": os.environ | {"PORT": "7"}, "start_new_session": True}
    expected_lines = subprocess.check_output([*argv, "a b", ""], text=True, **options).splitlines()
    starter = create_starter(*argv)
    for _ in ("traced", "warm"):
        lines = run_program(starter, "a b", "", port="7")[1].splitlines()
        assert lines[:-1] == expected_lines[:-1] == ["imported"]
        assert json.loads(lines[-1]) == json.loads(expected_lines[-1])
    assert starter.ram_bytes > 1 << 20


def test_exit_status_and_traceback_are_the_same_as_after_a_normal_start(venv, create_starter):
    script = venv.write_script("server.py", "import atexit, os, sys; atexit.register(print, 'end'); exec(sys.argv[1])")
    starter = create_starter(venv.python, "-u", str(script))
    run_program(starter, "")
    for code in ("sys.exit(3)", "sys.exit('text')", "1 / 0", "os.kill(os.getpid(), 15)"):
        expected = subprocess.run([venv.python, "-u", script, code], stdout=-1, stderr=-2, text=True)
        assert run_program(starter, code)[:2] == (expected.returncode, expected.stdout.strip())


def test_random_state_is_fresh(venv, create_starter):
    venv.install_module("dice", "import random; fresh, seeded = random.Random(), random.Random(1)")
    code = """import dice, multiprocessing, random
print(random.random(), dice.fresh.random(), multiprocessing.current_process().authkey.hex(), dice.seeded.random())"""
    _, first, second = map(str.split, read_outputs(create_starter(venv.python, "-c", code), 3))
    assert [left == right for left, right in zip(first, second, strict=True)] == [False, False, False, True]


def test_unseeded_numpy_generators_of_a_library_are_fresh(venv, create_starter):
    (numpy_directory,) = pytest.importorskip("numpy").__path__
    (venv.site_packages / "numpy").symlink_to(numpy_directory)
    library = """
        import os, numpy.random as r
        generators, pid = [r.default_rng(), r.RandomState(), r.default_rng(1 << 127), r.RandomState(1)], os.getpid()
        """
    venv.install_module("dice", library)
    code = "import dice, os; print(dice.pid != os.getpid(), *(generator.random() for generator in dice.generators))"
    _, first, second = map(str.split, read_outputs(create_starter(venv.python, "-c", code), 3))
    assert first[0] == second[0] == "True"
    assert [left == right for left, right in zip(first[1:], second[1:], strict=True)] == [False, False, True, True]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_multiprocessing_children_start_warm(venv, create_starter, method):
    script = venv.write_script(
        "server.py",
        f"""
        import multiprocessing, os, sys
        context = multiprocessing.get_context({method!r})

        def report(queue, generation):
            import probe
            queue.put((probe.IMPORTER_PID != os.getpid(), os.environ["LATE"]))
            if generation == 1:
                run_child(queue, 2)
            sys.exit(5)

        def run_child(queue, generation):
            child = context.Process(target=report, args=(queue, generation))
            child.start()
            child.join()
            return child.exitcode

        if __name__ == "__main__":
            os.environ["LATE"] = "set"
            queue = context.SimpleQueue()
            print(run_child(queue, 1), queue.get(), queue.get())
        """,
    )
    assert read_outputs(create_starter(venv.python, str(script))) == [
        "5 (False, 'set') (False, 'set')",
        # A process that `os.fork` created, as `forkserver` children are, cannot use its parent's spawn server.
        f"5 (True, 'set') ({method == 'spawn'}, 'set')",
    ]


def test_child_starts_normally_if_a_preloaded_module_read_a_variable_that_has_changed(venv, create_starter):
    venv.install_module("settings", "import os; MODE = os.getenv('MODE')")
    script = venv.write_script(
        "server.py",
        """
        import multiprocessing, os, settings
        def report():
            print(settings.MODE)
        if __name__ == "__main__":
            os.environ["MODE"] = "child"
            multiprocessing.get_context("spawn").Process(target=report).start()
        """,
    )
    cold, warm = read_outputs(create_starter(venv.python, str(script)))
    assert cold == "child"
    assert warm.endswith("another value of $MODE\nchild")


def test_variables_that_are_set_before_an_import_are_replayed_and_verified(venv, create_starter):
    venv.install_module("settings", "import os; MODE = os.getenv('MODE')")
    code = f"""import os, sys; print(os.getenv("MODE")); os.environ["MODE"] = sys.argv[1]
import settings; print(settings.MODE); {PRINT_IS_WARM}"""
    starter = create_starter(venv.python, "-c", code)
    assert run_program(starter, "top-secret") == (0, "None\ntop-secret\nFalse", set())
    assert run_program(starter, "top-secret") == (0, "None\ntop-secret\nTrue", set())
    assert [b"top-secret" in path.read_bytes() for path in venv.directory.glob("state/*/*")] == [False]
    assert run_program(starter, "other")[2] == {"MODE"}
    starter.relearn_plan({"MODE"})
    assert read_outputs(starter) == ["None\n0\nFalse", "None\n1\nFalse"]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import sys; sys.argv[1]", "reads the command line"),
        ("import os; os.getenv('PORT')", "reads $PORT"),
        ("import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()", "thread"),
        ("import socket; connection = socket.socket()", "socket"),
        ("import own_module", "own_module"),
    ],
)
def test_unsafe_library_is_not_preloaded_but_the_others_are(venv, create_starter, caplog, source, reason):
    venv.install_module("unsafe", f"{source}\nimport os; IMPORTER_PID = os.getpid()")
    venv.write_script("own_module.py", "")
    script = venv.write_script(
        "server.py", f"import os, unsafe; assert unsafe.IMPORTER_PID == os.getpid()\n{PRINT_IS_WARM}"
    )
    assert read_outputs(create_starter(venv.python, str(script))) == ["False", "True"]
    assert reason in caplog.text


def test_own_modules_run_only_in_the_program(venv, create_starter):
    source = "open('runs', 'a').write(__name__ + ' ')"
    venv.write_script("own_module.py", f"import probe; {source}")
    venv.install_module("local_install", source)
    for name, text in {
        "direct_url.json": '{"dir_info": {}}',
        "INSTALLER": "pip",
        "RECORD": "local_install.py,,",
    }.items():
        venv.write_script(venv.site_packages / "local_install-1.dist-info" / name, text)
    script = venv.write_script("server.py", f"import own_module, local_install; {PRINT_IS_WARM}")
    assert read_outputs(create_starter(venv.python, str(script))) == ["False", "True"]
    assert (venv.directory / "runs").read_text() == "own_module local_install " * 2


@pytest.mark.parametrize("change", ["upgrade", "installation", "shadowing", "edit"])
def test_changed_files_are_noticed(venv, create_starter, change):
    library = "try:\n from extra import VERSION\nexcept ImportError:\n import os; VERSION = os.getenv('VERSION', 'old')"
    venv.install_module("library", library)
    source = f"import library; print(library.VERSION); {PRINT_IS_WARM}"
    starter = create_starter(venv.python, str(venv.write_script("server.py", source)))
    assert read_outputs(starter) == ["old\nFalse", "old\nTrue"]
    if change == "edit":
        venv.write_script("server.py", f"import os; os.environ['VERSION'] = 'new'; {source}")
    elif change == "shadowing":
        venv.write_script("library.py", "VERSION = 'new'")
    else:
        venv.install_module("library" if change == "upgrade" else "extra", "VERSION = 'new'")
    assert read_outputs(starter) == ["new\nFalse", "new\nTrue"]


def test_stored_plan_makes_the_first_start_warm(venv, create_starter):
    outputs = [read_outputs(create_starter(venv.python, "-c", PRINT_IS_WARM), 1) for _ in range(2)]
    assert outputs == [["False"], ["True"]]


def test_program_outlives_its_fork_server_and_a_dead_one_is_replaced(venv, create_starter):
    code = (
        f"{PRINT_IS_WARM}; print(probe.IMPORTER_PID); import signal, sys; sys.argv[1:] == ['wait'] and signal.pause()"
    )
    starter = create_starter(venv.python, "-u", "-c", code)
    fork_server = psutil.Process(int(read_outputs(starter)[1].split()[1]))
    run = starter.start_process(["wait"])
    starter.stop_fork_server()
    assert run.is_warm and not fork_server.is_running()
    run.process.stop(10)
    run.process.popen.stdout.close()
    starter.finish_trace(run)
    assert run.process.popen.wait() == -signal.SIGTERM
    pid = int(run_program(starter)[1].split()[1])
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert run_program(starter)[1].startswith("True")


def test_script_beside_a_module_with_a_standard_name_starts_normally(venv, create_starter, caplog):
    venv.write_script("json.py", "IS_OWN = True")
    script = venv.write_script("server.py", "import json; print(json.IS_OWN)")
    assert read_outputs(create_starter(venv.python, str(script))) == ["True", "True"]
    assert "no import was traced" in caplog.text


@pytest.mark.parametrize("command", ["sh -c true", "no-such-program", "{python}", "{python} -i x.py", "{python} ."])
def test_other_commands_are_not_recognized(command):
    assert parse_python_command(command.format(python=sys.executable).split(), os.environ) is None

"""Whole programs, written without a `__main__` guard."""

import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support.gateway import is_process_running, wait_until

SHARED_GLOBALS_SCRIPT = """
    import dataclasses, functools, hotseat
    print("top")
    session, cache, scale = None, {}, 2

    @dataclasses.dataclass
    class Picture:
        size: int
        def get_scaled_size(self):
            return self.size * scale

    @functools.cache
    def get_tokenizer():
        return object()

    def initialize(name):
        global session, worker_only
        session = worker_only = name
        cache["warm"] = True

    def draw(model, size):
        cache[size] = get_tokenizer()
        return Picture(size * scale), session, len(cache), len(set(cache.values()))

    with hotseat.ProcessPool(workers=1, budget="1GiB", initializer=initialize, initargs=("open",)) as pool:
        pool.add("m", load=lambda: "model")
        assert pool.submit("m", draw, 1).result() == (Picture(2), "open", 2, 2)
        scale = 10
        assert pool.submit("m", draw, 2).result() == (Picture(20), "open", 3, 2)
        scale = 100
        assert (Picture(1).get_scaled_size(), session, cache) == (100, None, {})
        assert pool.submit("m", lambda model, gap="": model + gap + worker_only).result() == "modelopen"
        assert pool.submit("m", lambda model: [scale for _ in model[:2]]).result() == [100, 100]
        pool.submit("m", print).result()
"""

BUSY_SCRIPT = """
    import os, sys, time, hotseat

    def run_forever(_):
        print(os.getpid())
        sum(range(10**12))  # never releases the GIL

    pool = hotseat.ProcessPool(workers=1, budget="1GiB")
    pool.add("m", load=str)
    jobs = [pool.submit("m", run_forever) for _ in range(3)]
    for job in jobs:
        job.add_done_callback(lambda job: print("cancelled" if job.cancelled() else job.exception(), flush=True))
"""


@pytest.fixture
def start_script(tmp_path):
    programs = []

    def start_script(source):
        (tmp_path / "script.py").write_text(source)
        argv = [sys.executable, tmp_path / "script.py"]
        programs.append(subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return programs[-1]

    yield start_script
    for program in programs:
        program.kill()
        program.communicate()


def test_script_runs_once_and_its_globals_behave_like_module_globals(start_script):
    output, errors = start_script(textwrap.dedent(SHARED_GLOBALS_SCRIPT)).communicate(timeout=120)
    assert (sorted(output.split()), errors) == (["model", "top"], "")


def test_functions_without_source_file_work():
    process = subprocess.run(
        [sys.executable, "-"], input=textwrap.dedent(SHARED_GLOBALS_SCRIPT), capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")


def test_plugin_loaded_by_path_works_like_a_script(start_script, tmp_path):
    plugin = tmp_path / "plugins" / "node.py"
    plugin.parent.mkdir()
    plugin.write_text(textwrap.dedent(SHARED_GLOBALS_SCRIPT))
    host_script = f"""
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("plugins_node", {str(plugin)!r})
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    """
    output, errors = start_script(textwrap.dedent(host_script)).communicate(timeout=120)
    assert (sorted(output.split()), errors) == (["model", "top"], "")


@pytest.mark.parametrize("final_statement", ["", "import gc; del pool; gc.collect()"])
def test_unclosed_pool_finishes_its_jobs_at_exit(start_script, final_statement):
    program = start_script(
        "import hotseat; pool = hotseat.ProcessPool(1, budget=9); pool.add('m', load=str, memory=1)\n"
        "for number in range(3): pool.submit('m', print, number)\n" + final_statement
    )
    output, errors = program.communicate(timeout=120)
    assert (output.split(), errors) == (["0", "1", "2"], "")


def test_no_worker_outlives_killed_parent(start_script):
    program = start_script(textwrap.dedent(BUSY_SCRIPT) + "time.sleep(600)")
    worker_pid = int(program.stdout.readline())
    program.kill()
    wait_until(lambda: not is_process_running(worker_pid))


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize(
    "final_statement",
    [
        "with pool: jobs[0].result()",
        "with pool: pass",
        "try: jobs[0].result()\nfinally: pool.close()",
        "jobs[0].result()",
    ],
)
def test_ctrl_c_ends_every_future_and_worker(start_script, final_statement):
    program = start_script(
        "import signal\nsignal.signal(2, signal.default_int_handler)\n" + textwrap.dedent(BUSY_SCRIPT) + final_statement
    )
    worker_pid = int(program.stdout.readline())
    program.send_signal(signal.SIGINT)
    output, _ = program.communicate(timeout=60)
    assert output.count("cancelled") == 2
    assert "the pool was interrupted" in output
    assert not is_process_running(worker_pid)


MULTIPROCESSING_SCRIPT = """
    import dataclasses, multiprocessing, os, hotseat
    print("top")
    lock = multiprocessing.get_context("spawn").Lock()
    offset = None

    @dataclasses.dataclass
    class Sample:
        value: int

    def set_lock(value):
        global lock
        lock = value

    def set_offset(value):
        global offset
        offset = value

    def shift(sample):
        return Sample(sample.value + offset)

    def run_children(model, method):
        with lock, multiprocessing.get_context(method).Pool(1, set_offset, (10,)) as children:
            return children.map(shift, [Sample(1), Sample(2)], 1), offset, os.path.basename(__file__)

    with hotseat.ProcessPool(workers=1, budget="1GiB", initializer=set_lock, initargs=(lock,)) as pool:
        pool.add("m", load=str)
        for method in multiprocessing.get_all_start_methods():
            result = pool.submit("m", run_children, method, run_timeout=60).result()
            assert result == ([Sample(11), Sample(12)], None, "script.py"), (method, result)
"""


def test_children_of_a_job_use_the_definitions_of_the_script_without_running_it(start_script):
    program = start_script(textwrap.dedent(MULTIPROCESSING_SCRIPT))
    output, errors = program.communicate(timeout=120)
    assert (output, program.returncode) == ("top\n", 0), errors


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize("final_statement", ["jobs[0].result(600)", "pool.close()"])
def test_ctrl_c_that_another_thread_receives_interrupts_the_wait(start_script, final_statement):
    """The kernel may deliver it to any thread, and then does not wake the main one."""
    interruption = """
    import signal, threading
    signal.signal(2, signal.default_int_handler)

    def interrupt_own_thread():
        while not jobs[0].running():
            time.sleep(0.05)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    threading.Thread(target=interrupt_own_thread).start()
    """
    _, errors = start_script(textwrap.dedent(BUSY_SCRIPT + interruption) + final_statement).communicate(timeout=60)
    assert "KeyboardInterrupt" in errors


DEFERRED_ANNOTATIONS_SCRIPT = """
    import dataclasses, typing, hotseat
    if typing.TYPE_CHECKING:
        from torch import Tensor

    @dataclasses.dataclass
    class Batch:
        size: int
        tensor: Tensor = None

    class Options:
        scale: int = 3

    default_batch = Batch(2)

    def scale_batch(model: Tensor, batch: Batch = None, *, offset: Tensor = 1) -> Batch:
        return Batch(default_batch.size * Options.scale + offset), typing.get_type_hints(Options)

    with hotseat.ProcessPool(workers=1, budget="1GiB") as pool:
        pool.add("m", load=str)
        print(pool.submit("m", scale_batch).result())
"""

LAZY_IMPORTS_SCRIPT = """
    lazy import wsgiref.util
    lazy from fractions import Fraction
    import hotseat

    def use_imports(model):
        return str(Fraction(2, 4)), wsgiref.util.guess_scheme({})

    with hotseat.ProcessPool(workers=1, budget="1GiB") as pool:
        pool.add("m", load=str)
        print(pool.submit("m", use_imports).result())
"""


def test_annotations_that_cannot_be_evaluated_do_not_prevent_pickling(start_script):
    output = start_script(textwrap.dedent(DEFERRED_ANNOTATIONS_SCRIPT)).communicate(timeout=120)
    assert output == ("(Batch(size=7, tensor=None), {'scale': <class 'int'>})\n", "")


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports require Python 3.15")
def test_job_can_use_lazy_imports_of_the_script(start_script):
    assert start_script(textwrap.dedent(LAZY_IMPORTS_SCRIPT)).communicate(timeout=120) == ("('1/2', 'http')\n", "")

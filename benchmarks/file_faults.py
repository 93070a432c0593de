"""Runs `autotune` with a fault at one of its operations on files: it is killed, or its disk is full from then on.

python -m benchmarks.file_faults kill|full|torn STEP BYTES MARKER ARGUMENTS...

A full disk is the kernel's limit on the size of files, set to BYTES, so writes really come up short. With `torn`, the
kernel kills the process in the middle of such a write. The folder MARKER is made once the fault has struck.
"""

import importlib
import multiprocessing
import os
import resource
import runpy
import signal
import sys
import threading


def inject(fault, step, size, marker):
    left = [step]

    def on_event(event, arguments):
        opens = event == "open" and not isinstance(arguments[0], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens or event in ("os.rename", "os.chmod", "os.remove")) and is_in_work(arguments[0]):
            left[0] -= 1
            if left[0] == -1:
                os.mkdir(marker)
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                if fault == "torn" and threading.current_thread() is threading.main_thread():
                    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    def is_in_work(path):
        return os.path.abspath(str(path)).startswith(os.getcwd())

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.addaudithook(on_event)


def call_with_fault(fault, words, cwd, env):
    """The same in a forked process, which is far quicker. Returns its exit code and its standard error."""
    context = multiprocessing.get_context("forkserver")
    reader, writer = context.Pipe(duplex=False)
    (process := context.Process(target=_become_command, args=(fault, words, cwd, env, writer))).start()
    writer.close()
    with reader, open(reader.fileno(), closefd=False) as errors:
        said = errors.read()
    process.join()
    return process.exitcode, said


def _become_command(fault, words, cwd, env, errors):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(errors.fileno(), 2)
    sys.argv, sys.dont_write_bytecode = ["autotune", *map(str, words)], True
    inject(*fault)
    importlib.import_module("autotune.cli.main").main()


if __name__ == "__main__":
    (fault, step, size, marker), sys.argv[1:] = sys.argv[1:5], sys.argv[5:]
    sys.dont_write_bytecode = True
    inject(fault, int(step), int(size), marker)
    runpy.run_module("autotune", run_name="__main__")

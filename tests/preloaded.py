"""Running a script in a fork of an interpreter that has imported torch, which saves seconds each time.

The script is `__main__`, imports robustloader itself, and ends through Python's own shutdown.
"""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time

server = None


@contextlib.contextmanager
def serving(env):
    """The caller must adopt orphans, which is how the scripts become its children."""
    global server
    command = [sys.executable, "-u", "-c", "__import__('preloaded').serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as server:
        try:
            yield
        finally:
            server.kill()
            server = None


class Fork:
    """With as much of `Popen` as makes sense."""

    def __init__(self, args, cwd, env, streams):
        self.args, self.returncode = args, None
        server.stdin.write(json.dumps([args, cwd, env, streams], default=str).encode() + b"\n")
        self.pid = int(server.stdout.readline())

    def poll(self):
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # as Popen has it
                pid, status = self.pid, 0
            if pid:
                self.returncode = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        return self.returncode

    def wait(self, timeout=None):
        start = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - start > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve():
    for line in iter(sys.stdin.buffer.raw.readline, b""):
        import torch  # not until it is needed

        with contextlib.suppress(ImportError):
            import torch._dynamo  # noqa: F401 (the first optimizer would)
        if "triton" not in sys.modules:  # it complains at exit of what is frozen
            gc.freeze()  # for a quick exit
        if _fork_orphan():
            return _run(*json.loads(line))


def _fork_orphan():
    """True in the new process. Its pid is announced once it has been adopted."""
    read_end, write_end = os.pipe()
    parent = os.fork()
    is_orphan = parent == 0
    if is_orphan:
        if os.fork():
            os._exit(0)
        os.setsid()
        os.write(write_end, b"%d\n" % os.getpid())
    os.close(write_end)
    if not is_orphan:
        os.waitpid(parent, 0)
        os.write(1, os.read(read_end, 32))
    os.close(read_end)
    return is_orphan


def _run(args, cwd, env, streams):
    for number, path in enumerate(streams):
        fd = os.open(path, os.O_WRONLY if number else os.O_RDONLY)
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[:], sys.path[0] = args, cwd
    sys.modules["numpy"].random.seed()  # or every script would draw the same numbers
    sys.modules["torch"].default_generator.seed()
    threading.main_thread()._native_id = os.getpid()  # as multiprocessing does after a fork
    main = sys.modules["__main__"]
    main.__file__ = args[0]
    with open(args[0], "rb") as file:
        code = compile(file.read(), args[0], "exec")
    exec(code, vars(main))

"""Python processes that are forked from a resident one, which has imported the heavy libraries already.

Tests start hundreds of processes, and each would spend four seconds on the same imports. A forked one has its own
arguments, environment, streams and random seeds, takes signals, and ends as any does. Only libraries that read nothing
of a test's environment as they are imported may be loaded ahead: neither huggingface_hub nor modal.

This file is also the resident's program, so it imports the standard library alone.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

_AHEAD, _WITH_TORCH = ("staticfire.stages", "modal_proto.api_grpc", "aiohttp"), ("torch._dynamo", "scipy.optimize")
_NEW_USER_AND_MOUNT_NAMESPACES = 0x10000000 | 0x00020000
_residents, _lock = {}, threading.Lock()


def python(script, *arguments, env, torch=True, **options):
    """`Popen` of this interpreter. It is a real start if a fork would not be the same.

    Without `torch`, the process has that only if it imports it.
    """
    command = [sys.executable, str(script), *map(str, arguments)]
    plain = options.keys() <= {"cwd", "stdout", "stderr", "text"} and not (
        env.get("PYTHONPATH") or command[1][0] == "-"
    )
    if plain and sys.platform == "linux" and not Path("/dev/nvidiactl").exists():  # CUDA does not survive a fork
        return Forked(command, env=env, torch=torch, **options)
    return subprocess.Popen(command, env=env, **options)


class Forked(subprocess.Popen):
    """Of `python SCRIPT ...` or `python -m MODULE ...`.

    With `isolated`, a shell script, it is like `setsid unshare -rm`, and runs that script first.
    """

    def __init__(self, command, *, env, torch=True, isolated=None, **options):
        self._ahead = _AHEAD + _WITH_TORCH * torch
        self._request = {"words": command[1:], "env": env, "isolated": isolated}
        self._request["cwd"] = os.fspath(options.get("cwd") or Path.cwd())
        self._reading = threading.Lock()
        super().__init__(command, **options)

    def _execute_child(self, command, *given):
        ends = given[9:15]  # the two ends of each standard stream
        streams = [usual if end == -1 else end for usual, end in enumerate((ends[0], ends[3], ends[5]))]
        self._status, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with _lock, theirs:
            resident = _resident(command[0], self._request["env"], self._ahead)
            socket.send_fds(resident, [json.dumps(self._request).encode()], [*streams, theirs.fileno()])
        self._close_pipe_fds(*ends)
        self.pid = int(self._status.recv(32))

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        with self._reading:
            if self.returncode is None:
                (poller := select.poll()).register(self._status, select.POLLIN)
                if not poller.poll(None if timeout is None else 1000 * max(timeout, 0)):
                    raise subprocess.TimeoutExpired(self.args, timeout)
                with self._status:
                    self.returncode = int(self._status.recv(32))
        return self.returncode


def _resident(executable, env, ahead):
    if (key := (executable, env.get("PYTHONPATH"), ahead)) not in _residents:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Pipes, because Python notes at its start whether its streams can seek.
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with theirs:
            command = [executable, "-P", __file__, str(theirs.fileno()), *ahead]
            process = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], cwd="/", **streams)
        assert ours.recv(1), process.communicate()[1].decode()
        atexit.register(lambda: (ours.close(), process.communicate()))
        _residents[key] = ours
    return _residents[key]


def _serve(requests, ahead):
    """Returns a request in each forked process. The resident itself ends when its test process does."""
    for name in ahead:
        with contextlib.suppress(ImportError):  # an image may lack it, and whoever needs it meets the same error
            importlib.import_module(name)
    gc.collect()
    gc.freeze()
    for number in (signal.SIGCHLD, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    requests.send(b".")
    while (received := socket.recv_fds(requests, 1 << 18, 4))[0]:
        request, descriptors = json.loads(received[0]), received[1]
        if not os.fork():  # a parent for the new process, which reports its id and its exit status
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if not (pid := os.fork()):
                return request, descriptors
            try:
                os.write(descriptors[3], str(pid).encode())
                for descriptor in descriptors[:3]:
                    os.close(descriptor)
                os.write(descriptors[3], str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])).encode())
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _become(request, descriptors):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, descriptor in enumerate(descriptors):
        if number < 3:
            os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    tempfile.tempdir = None
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if request["isolated"]:
        _isolate(request["isolated"])
    if (words := request["words"])[0] == "-m":
        sys.argv[:] = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = words
        sys.path.insert(0, str(Path(words[0]).absolute().parent))
        runpy.run_path(words[0], run_name="__main__")


def _isolate(script):
    os.setsid()
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_USER_AND_MOUNT_NAMESPACES):
        raise OSError(ctypes.get_errno(), "unshare failed")
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    subprocess.run(["sh", "-ec", f"mount --make-rprivate /\n{script}"], check=True)


if __name__ == "__main__":
    _become(*_serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:]))

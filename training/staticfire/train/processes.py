"""This module trains in several processes under torchrun.

The attempt's own process stays outside them with the supervisor: it holds the claim, the ledger, the
volumes and the signals. The workers call it over a socket, and end the moment that it is gone. So a signal
reaches them as a Stop at a safe point, and torchrun never gets to kill them in the middle of a save.
"""

import contextlib
import dataclasses
import os
import secrets
import subprocess
import sys
import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

from staticfire.config.children import import_environment
from staticfire.config.storage import Json
from staticfire.config.workspace import Cluster, Workspace
from staticfire.engine.stopping import Supervisor
from staticfire.train.job import AttemptSpec

KEY_VARIABLE = "STATICFIRE_WORKER_KEY"
_CLUSTER_PORTS = {"rendezvous": 29500, "supervisor": 29501}
_RENDEZVOUS_SECONDS = 120


def train_in_processes(spec: AttemptSpec, corpus: Path, supervisor: Supervisor, workspace: Workspace) -> Json:
    cluster = workspace.cluster
    while True:
        key = str(workspace.launch_id) if cluster else secrets.token_hex()
        address = (cluster.addresses[0], _CLUSTER_PORTS["supervisor"]) if cluster else ("127.0.0.1", 0)
        with contextlib.closing(_Desk(spec, supervisor, address, key)) as desk:
            status = _torchrun(spec.config.processes, corpus, desk.address, key, cluster)
        if isinstance(desk.outcome, dict):
            return desk.outcome
        if desk.outcome is not None:
            raise desk.outcome
        record = spec.run.record()
        if desk.out_of_memory and record:
            record.execution |= dataclasses.asdict(record.layout().leaner())
            spec.run.write_record(record)
        if not (desk.out_of_memory and record) or cluster:  # the platform starts a whole cluster again
            raise RuntimeError(f"torchrun ended with status {status}; its output has the cause")
        job = spec.job.with_flags(micro_batch=None, grad_ckpt=None, fsdp=None)
        spec = dataclasses.replace(spec, job=job, record=record)


def follow_leader(processes: int, corpus: Path, workspace: Workspace) -> None:
    """Runs torchrun on a cluster node other than the first. Such nodes write nothing."""
    assert workspace.cluster
    address = workspace.cluster.addresses[0], _CLUSTER_PORTS["supervisor"]
    if status := _torchrun(processes, corpus, address, str(workspace.launch_id), workspace.cluster):
        raise RuntimeError(f"torchrun ended with status {status}; the first node's output has the cause")


def _torchrun(processes: int, corpus: Path, desk: tuple[str, int], key: str, cluster: Cluster | None) -> int:
    if cluster:
        where = [f"--nnodes={len(cluster.addresses)}", f"--node-rank={cluster.rank}"]
        where += [f"--master-addr={cluster.addresses[0]}", f"--master-port={_CLUSTER_PORTS['rendezvous']}"]
        where += [f"--rdzv-conf=timeout={_RENDEZVOUS_SECONDS}"]
    else:
        where = ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *where, f"--nproc-per-node={processes}"]
    command += ["--max-restarts=0", "-m", "staticfire.train.worker", desk[0], str(desk[1]), str(corpus)]
    environment = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // processes, 1))} | dict(os.environ)
    environment |= {KEY_VARIABLE: key} | import_environment()
    if cluster:  # NCCL then fails without RDMA, where it would fall back to sockets on a metered network
        environment["NCCL_NET"] = "IB"
    # In a session of its own, so that Ctrl-C reaches this process alone. Standard output is the result's.
    return subprocess.run(command, env=environment, stdout=2, start_new_session=True).returncode


class _Desk:
    """Answers the workers' calls, each connection on a thread."""

    def __init__(self, spec: AttemptSpec, supervisor: Supervisor, address: tuple[str, int], key: str) -> None:
        self._spec = spec
        self._supervisor = supervisor
        self._key = key.encode()
        self._listener = Listener(address, backlog=256, authkey=self._key)
        self.address: Any = self._listener.address
        self.outcome: Json | Exception | None = None
        self.out_of_memory = self._closed = False
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._closed = True
        Client(self.address, authkey=self._key).close()  # wakes the acceptor
        self._acceptor.join()
        self._listener.close()

    def spec(self) -> AttemptSpec:
        return self._spec

    def report(self, outcome: Json | Exception) -> None:
        self.outcome = outcome

    def report_out_of_memory(self) -> None:
        self.out_of_memory = True

    def _accept(self) -> None:
        while not self._closed:
            with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):  # not a worker, or a dead one
                threading.Thread(target=self._serve, args=[self._listener.accept()], daemon=True).start()

    def _serve(self, connection: "Connection[Any, Any]") -> None:
        with connection, contextlib.suppress(EOFError, ConnectionError):  # the worker has ended
            while True:
                name, arguments = connection.recv()
                try:
                    answer = getattr(self if hasattr(self, name) else self._supervisor, name)(*arguments)
                except Exception as error:  # noqa: BLE001 - raised again in the caller
                    answer = error
                connection.send(answer)

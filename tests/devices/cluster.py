"""Worker processes that stay up between checks, with simulated devices, in one process or more."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import signal
import socket
import traceback

import jax
from jaxlib import _jax

from tests import quick

LOOPBACK = "127.0.0.1"
PATIENCE_SECONDS = 600


class Cluster:
    """Starts at its first check, and again after a failure that may have left a process waiting."""

    def __init__(self, processes, devices):
        self.processes, self.devices, self.workers, self.ids = processes, devices, [], []

    def run(self, check):
        """The traceback of a check, or None if it passed in every process."""
        if not self.workers:
            self.start(_join)
        calls = [worker.submit(_run, check) for worker in self.workers]
        try:
            for call in concurrent.futures.as_completed(calls, PATIENCE_SECONDS):
                if failure := call.result():
                    if self.processes > 1:
                        self.stop()
                    return failure
        except BaseException:
            self.stop()
            raise
        return None

    def stop(self):
        # The coordinator goes last, or the others would report its loss.
        for process in reversed(self.ids):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        for worker in self.workers:
            worker.shutdown()
        self.workers, self.ids = [], []

    def start(self, join):
        """Call `join(coordinator, processes, index)` in each new process."""
        with socket.create_server((LOOPBACK, 0)) as free:
            address = f"{LOOPBACK}:{free.getsockname()[1]}"
        spawn = multiprocessing.get_context("spawn")
        self.workers = [
            concurrent.futures.ProcessPoolExecutor(1, spawn) for _ in range(self.processes)
        ]
        ids = [worker.submit(os.getpid) for worker in self.workers]
        self.ids = [call.result() for call in ids]
        for worker in self.workers:
            worker.submit(_configure, address, self.devices // self.processes).result()
        joins = [
            worker.submit(join, address, self.processes, index)
            for index, worker in enumerate(self.workers)
        ]
        return [call.result(PATIENCE_SECONDS) for call in joins]


def _configure(address, devices):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ.update(quick.ENVIRONMENT)
    os.environ["JAX_COORDINATOR_BIND_ADDRESS"] = address
    # JAX has no option for this, and gloo would listen on the address of the host's name.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=LOOPBACK
    )


def _join(address, processes, index):
    if processes > 1:
        jax.distributed.initialize(address, processes, index, cluster_detection_method="deactivate")
    assert jax.process_count() == processes


def _run(check):
    try:
        check(jax.make_mesh((jax.device_count(),), ("devices",)))
    except BaseException:  # That of `pytest.raises` is no Exception.
        return f"in process {jax.process_index()}:\n{traceback.format_exc()}"
    return None

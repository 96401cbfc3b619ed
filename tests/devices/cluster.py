"""Worker processes that stay up between checks, as 4 devices in one process or in two."""

import concurrent.futures
import contextlib
import functools
import importlib
import multiprocessing
import os
import signal
import socket
import traceback

import jax
from jaxlib import _jax

DEVICES = 4
LOOPBACK = "127.0.0.1"
PATIENCE_SECONDS = 600


class Cluster:
    """Starts at its first check, and again after a failure that may have left a process waiting."""

    def __init__(self, processes):
        self.processes, self.workers, self.ids = processes, [], []

    def run(self, module, name):
        """The traceback of a check, or None if it passed in every process."""
        if not self.workers:
            self._start()
        calls = [worker.submit(_run, module, name) for worker in self.workers]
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

    def _start(self):
        with socket.create_server((LOOPBACK, 0)) as free:
            address = f"{LOOPBACK}:{free.getsockname()[1]}"
        spawn = multiprocessing.get_context("spawn")
        self.workers = [
            concurrent.futures.ProcessPoolExecutor(1, spawn) for _ in range(self.processes)
        ]
        ids = [worker.submit(os.getpid) for worker in self.workers]
        self.ids = [call.result() for call in ids]
        joins = [
            worker.submit(_join, address, self.processes, number)
            for number, worker in enumerate(self.workers)
        ]
        for call in joins:
            call.result(PATIENCE_SECONDS)


def _join(address, processes, number):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES // processes)
    jax.config.update("jax_disable_most_optimizations", True)
    if processes > 1:
        # JAX has no option for this, and gloo would listen on the address of the host's name.
        _jax.make_gloo_tcp_collectives = functools.partial(
            _jax.make_gloo_tcp_collectives, hostname=LOOPBACK
        )
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            address,
            processes,
            number,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    assert (jax.device_count(), jax.process_count()) == (DEVICES, processes)


def _run(module, name):
    try:
        getattr(importlib.import_module(module), name)(jax.make_mesh((DEVICES,), ("devices",)))
    except BaseException:  # That of `pytest.raises` is no Exception.
        return f"in process {jax.process_index()}:\n{traceback.format_exc()}"
    return None

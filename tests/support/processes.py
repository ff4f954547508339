"""Starts other interpreters, and ends them."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys

import psutil

ROOT = pathlib.Path(__file__).parents[2]


def start_python(*arguments, cwd=ROOT, prefix=(), **environment):
    """Starts a new interpreter. An environment variable of None is unset."""
    merged = {**os.environ, "PYTHONPATH": str(ROOT), "XLA_FLAGS": None, **environment}
    return subprocess.Popen(
        [*prefix, sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={name: value for name, value in merged.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, code=0):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


def finish_all(processes):
    try:
        return [finish(process) for process in processes]
    finally:
        for process in processes:
            process.kill()


def worker_configs(count):
    """Returns a `TF_CONFIG` for each worker of a cluster on loopback."""
    with contextlib.ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]}
    tasks = [{"type": "worker", "index": index} for index in range(count)]
    return [json.dumps({"cluster": cluster, "task": task}) for task in tasks]


def python(*arguments, **keywords):
    return finish(start_python(*arguments, **keywords))


def resident_bytes(pid=None):
    """Those of a process, by default this one."""
    return psutil.Process(pid).memory_info().rss

"""A `python` that starts with Shardwise already imported, for jobs that would spend most of their time importing.

A server imports Shardwise once. The launcher starts a small client in each rank's place, which hands its arguments,
environment and open files to the server, and the server forks the rank. The launcher, MPI, the guard and the way in
which the job ends are all real. The start is not, so tests of what happens before or during the import, or at the
first op, cannot use it.
"""

import atexit
import functools
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

HERE = Path(__file__).parent

_until_exit = ExitStack()
atexit.register(_until_exit.close)


def warm_python(ranks=None, env=None):
    """The path of a program that takes `script`, `-c code` or `-m module` as Python does, with `env` in force."""
    if sys.platform != "linux":
        return sys.executable
    environment = os.environ | (env or {})
    environment.pop("PYTEST_CURRENT_TEST", None)
    # Neighbouring ranks come from different servers, so that their strings hash differently, as in any other job.
    return _client(*(_server(frozenset(environment.items()), number) for number in range(2 if ranks else 1)))


@functools.cache
def _server(environment, number):
    """Its address. Settings are read on import, so each environment has its own. It ends when its stdin is closed."""
    address = str(_new_folder() / "socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, HERE / "server.py", str(listener.fileno())]
        server = subprocess.Popen(command, env=dict(environment), stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    _until_exit.enter_context(server)
    return address


@functools.cache
def _client(*addresses):
    command = shlex.join([sys.executable, "-IS", str(HERE / "client.py"), os.pathsep.join(addresses)])
    (program := _new_folder() / "python").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    program.chmod(0o755)
    return str(program)


def _new_folder():
    return Path(_until_exit.enter_context(tempfile.TemporaryDirectory()))

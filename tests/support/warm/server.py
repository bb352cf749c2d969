"""Imports Shardwise and its plugins, and then forks a process for each client."""

import contextlib
import fcntl
import gc
import marshal
import os
import runpy
import select
import signal
import socket
import sys

import numpy as np

import shardwise as sw
from shardwise.dist.runtime import launch, world

LARGEST_REQUEST, MOST_DESCRIPTORS = 2**20, 64


def serve(listener):
    """Returns a request and its open files, but only in the process that is to carry it out."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            request, received, *_ = socket.recv_fds(client, LARGEST_REQUEST, MOST_DESCRIPTORS)
            if process := os.fork():
                try:
                    supervise(process, client)
                finally:
                    os._exit(0)
            client.close()
            return marshal.loads(request), received
        client.close()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def supervise(process, client):
    """Passes the client's signals on, its death included, and tells it how the process has ended."""
    ended = os.pidfd_open(process)
    while ended not in select.select([ended, client], [], [])[0]:
        if not (message := client.recv(1)):
            os.kill(process, signal.SIGKILL)
            break
        os.kill(process, message[0])
    client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]))


def take_over(received, descriptors):
    """Gives the client's files the numbers that they have there, by way of numbers that none of them has."""
    copies = [fcntl.fcntl(file, fcntl.F_DUPFD, max(descriptors) + 1) for file in received]
    for file in received:
        os.close(file)
    for copy, number in zip(copies, descriptors, strict=True):
        os.dup2(copy, number)
        os.close(copy)


def join_the_job():
    """Does what the import would have done. Every thread's default is the server's transport, so that is changed."""
    held, joined = world.current_transport.get(), launch.connect()
    held.__class__, held.__dict__ = type(joined), joined.__dict__


def run(arguments):
    match arguments:
        case ["-c", code, *rest]:
            sys.argv, sys.path[0] = ["-c", *rest], ""
            exec(compile(code, "<string>", "exec"), {"__name__": "__main__"})
        case ["-m", module, *_]:
            sys.argv, sys.path[0] = arguments[1:], os.getcwd()
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.realpath(script))
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    (sw.ones(2) * 2).sum()  # loads the plugins, and what numba needs for any kernel
    gc.freeze()  # or each process would copy all of the server's memory as it collects garbage
    (arguments, environment, folder, cores, descriptors), received = serve(socket.socket(fileno=int(sys.argv[1])))
    take_over(received, descriptors)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.sched_setaffinity(0, cores)
    np.random.seed()
    join_the_job()
    run(arguments)

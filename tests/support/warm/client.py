"""Stands in for a process that the server forks: it passes signals on, and ends as that process has ended."""

import marshal
import os
import signal
import socket
import sys

addresses, arguments = sys.argv[1].split(os.pathsep), sys.argv[2:]
rank = int(os.environ.get("PMI_RANK") or os.environ.get("PMIX_RANK") or 0)
# Besides the standard streams, these include the launcher's channel to the rank.
descriptors = [int(name) for name in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{name}")]

server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
server.connect(addresses[rank % len(addresses)])
request = marshal.dumps((arguments, dict(os.environ), os.getcwd(), os.sched_getaffinity(0), descriptors))
socket.send_fds(server, [request], descriptors)

PASSED_ON = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
for number in PASSED_ON:
    signal.signal(number, lambda number, _: server.send(bytes([number])))
status = int(server.recv(16))
if status < 0:
    for number in PASSED_ON:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
os._exit(status)

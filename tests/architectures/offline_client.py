"""Run as a script: serves an archive, sends the requests on stdin, and writes the replies."""

import fcntl
import json
import socket
import struct
import sys
from pathlib import Path

import requests

import pixserve

SET_INTERFACE_FLAGS, UP = 0x8914, 1

if __name__ == "__main__":
    archive, report, isolated = sys.argv[1:]
    if isolated == "True":
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
        assert not Path("/proc/net/route").read_text().splitlines()[1:]
    with pixserve.serve(archive, port=0) as server:
        url = server.prediction_url()
        replies = [requests.post(url, timeout=300, **options) for options in json.load(sys.stdin)]
    Path(report).write_text(json.dumps([[reply.status_code, reply.json()] for reply in replies]))

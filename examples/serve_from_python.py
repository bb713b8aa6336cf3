"""Starts a server with the built-in upscaler, sends it one photo, and stops it.

python examples/serve_from_python.py photo.jpg out.png
"""

import sys
from http.client import HTTPConnection
from pathlib import Path

import pixserve

photo, output = map(Path, sys.argv[1:])
if not photo.is_file():
    sys.exit(f"There is no file {photo}.")

with pixserve.serve("upscale-x2", port=0) as server:
    print(f"Serving at {server.prediction_url()}")
    connection = HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/predictions/upscale-x2", photo.read_bytes())
    reply = connection.getresponse()
    if reply.status != 200:
        sys.exit(reply.read().decode())
    output.write_bytes(reply.read())
    print(f"Wrote {output}, made by {reply.headers['X-Pixserve-Runtime']}")

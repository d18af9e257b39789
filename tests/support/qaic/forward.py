"""What Qiln starts as the compiler: forward.py SOCKET FLAGS...

The test's own process does the work, since importing ONNX takes much longer than a tiny compile.
"""

import json
import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(sys.argv[1])
    connection.sendall(json.dumps([os.getcwd(), *sys.argv[2:]]).encode() + b"\n")
    sys.exit(json.load(connection.makefile()))

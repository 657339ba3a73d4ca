"""Takes the place of the program: `relay.py URL serve MODEL FLAGS...`.

The test's process, which has torch loaded already, makes the stand-in. This one only listens for it.
"""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.client import HTTPConnection


def copy(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def main(url, _serve, *words):
    engine = subprocess.Popen(["sleep", "300"])  # vLLM has child processes too
    test = HTTPConnection(url.removeprefix("http://"))
    told = {"words": words, "variables": dict(os.environ), "pids": [os.getpid(), engine.pid]}
    test.request("POST", "/", json.dumps(told))
    behind = json.load(test.getresponse())
    listener = socket.create_server((words[words.index("--host") + 1], int(words[words.index("--port") + 1])))
    while True:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", behind))
        for pair in (ends, ends[::-1]):
            threading.Thread(target=copy, args=pair, daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A Cordon client in Python's standard library. Copy the class, or run the file:

    python3 examples/python_client.py [WORKSPACE]

It needs a running daemon: `cordon serve`, or the one that `cordon run` starts automatically.
"""

import json
import os
import socket
import sys
from pathlib import Path


class Refusal(Exception):
    """The daemon rejected a request. `code` is FORBIDDEN, INVALID_POLICY and so on."""

    def __init__(self, error):
        super().__init__(error["message"])
        self.code = error.get("data", {}).get("code")


def get_default_socket_path():
    getenv = os.environ.get
    if getenv("CORDON_SOCKET"):
        return Path(getenv("CORDON_SOCKET"))
    if getenv("CORDON_STATE_DIR"):
        return Path(getenv("CORDON_STATE_DIR"), "cordon.sock")
    base_directory = getenv("XDG_RUNTIME_DIR") or getenv("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(base_directory, "cordon", "cordon.sock")


class Cordon:
    """One request at a time. Closing the connection cancels its job."""

    def __init__(self, path=None):
        path = path or get_default_socket_path()
        if not os.path.exists(path):
            raise ConnectionError(f"no daemon is running at {path}. Start one with: cordon serve")
        # The socket's owner must be trusted: it receives the code and enforces the policy.
        if os.stat(path).st_uid not in (0, os.geteuid()):
            raise PermissionError(f"the socket {path} is owned by uid {os.stat(path).st_uid}, expected 0 or {os.geteuid()}")
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.fspath(path))
            self._stream = connection.makefile("rwb")
        if os.environ.get("CORDON_TOKEN"):
            self.call("hello", token=os.environ["CORDON_TOKEN"])

    def call(self, method, on_notification=None, **params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        self._stream.write(json.dumps(request).encode() + b"\n")
        self._stream.flush()
        for message in map(json.loads, self._stream):
            if "error" in message:
                raise Refusal(message["error"])
            if "result" in message:
                return message["result"]
            if on_notification:
                on_notification(message["method"], message["params"])
        raise ConnectionError(f"the daemon closed the connection before it responded to {method}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stream.close()


def print_output(method, params):
    if method == "run.output":
        print(params["data"], end="")


def main(workspace):
    with Cordon() as cordon:
        print("value:", cordon.call("run", code="input.a * input.b", input={"a": 6, "b": 7})["value"])
        cordon.call("run", print_output, workspace=workspace, shell="echo streamed from $PWD", stream=True)

        result = cordon.call("run", workspace=workspace, policy="read-only", shell="echo text > note.txt")
        for denial in result["denials"]:
            print("denied:", denial["kind"], denial["target"])

        try:
            cordon.call("run", workspace=workspace, argv=["ls"], cwd="..")
        except Refusal as refusal:
            print("refused:", refusal.code)


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1] if len(sys.argv) > 1 else "."))

"""Implements the guest side of the control protocol, and the global `tools`."""

import _thread
import contextlib
import json
import os
import signal

from .values import encode_line, convert_tool_argument

GUEST_FD = 3


class ToolError(Exception):
    __module__ = "builtins"


@contextlib.contextmanager
def _block_sigint():
    # The mask is read first, because the call that blocks SIGINT can raise KeyboardInterrupt for an earlier signal.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class Channel:
    def __init__(self):
        os.set_inheritable(GUEST_FD, False)
        os.set_blocking(GUEST_FD, True)
        self._reader = open(GUEST_FD, "rb", closefd=False)
        self._lock = _thread.allocate_lock()
        self._pid = os.getpid()
        self._pending_calls = {}
        self._last_call_id = 0
        self._requests = None
        self._is_evaluating = False

    @property
    def is_forked(self):
        """True in a child process that the job forked, which must not use the socket."""
        return os.getpid() != self._pid

    def send_line(self, line):
        # SIGINT is blocked so that an interrupt cannot cause a partial write.
        with _block_sigint(), self._lock:
            unsent_bytes = memoryview(line)
            while unsent_bytes:
                unsent_bytes = unsent_bytes[os.write(GUEST_FD, unsent_bytes) :]

    def receive_request(self):
        """Returns the next `eval` request, or None when the daemon has closed the socket."""
        request = self._requests.get() if self._requests else self._read_request()
        self._is_evaluating = True
        return request

    def finish_evaluation(self, line):
        self._is_evaluating = False
        self.send_line(line)
        for call_id in list(self._pending_calls):
            self._resolve_call({"call": call_id, "error": "The call ended before the tool returned a result."})

    async def call_tool(self, name, args):
        import asyncio

        if self.is_forked or not self._is_evaluating:
            raise ToolError(f"Cannot call tools.{name}: this process is a fork, or no evaluation is in progress.")
        future = asyncio.get_running_loop().create_future()
        with self._lock:
            self._last_call_id = call_id = self._last_call_id + 1
            self._start_reader()
        line = encode_line({"type": "tool", "call": call_id, "name": name, "args": args}, "The tool's argument")
        self._pending_calls[call_id] = future
        self.send_line(line)
        result = await future
        if result.get("error") is not None:
            raise ToolError(result["error"])
        return result.get("value")

    def _start_reader(self):
        """Starts the thread that delivers tool results to any event loop. The first tool call starts it."""
        import queue
        import threading

        def read_requests():
            for request in iter(self._read_request, None):
                self._requests.put(request)
            os._exit(0)

        if not self._requests:
            # An interrupt between these statements would leave a queue with no producer. The thread inherits the mask.
            with _block_sigint():
                self._requests = queue.SimpleQueue()
                threading.Thread(target=read_requests, daemon=True).start()

    def _read_request(self):
        # An `interrupt` message is ignored: the accompanying SIGINT interrupts the call.
        for line in self._reader:
            message = json.loads(line)
            if message["type"] == "eval":
                return message
            if message["type"] == "toolResult":
                self._resolve_call(message)
        return None

    def _resolve_call(self, result):
        future = self._pending_calls.pop(result["call"], None)
        if future is None:
            return
        try:
            future.get_loop().call_soon_threadsafe(lambda: future.done() or future.set_result(result))
        except RuntimeError:
            pass  # The future's event loop is closed, so nothing awaits it.


class Tools:
    """The global `tools`. A name that is not an identifier is accessed as `tools["a-b"]`."""

    def __init__(self, names, channel):
        vars(self).update((name, _create_tool(name, channel)) for name in names)

    def __getitem__(self, name):
        return vars(self)[name]

    def __repr__(self):
        return f"<tools: {', '.join(vars(self))}>"


def _create_tool(name, channel):
    def invoke_tool(args=None, /, **kwargs):
        if kwargs and args is not None:
            raise TypeError(f"tools.{name} takes one positional argument or keyword arguments, not both.")
        return channel.call_tool(name, convert_tool_argument(kwargs or args))

    return invoke_tool

import atexit
import gc
import resource
import signal
import sys

from .channel import Channel, Tools
from .evaluate import Evaluator
from .figures import suppress_show_warning, collect_figures
from .process_state import apply_settings, flush_open_files, flush_output, prepare_process
from .values import describe_error, encode_line, render_value


def _get_usage():
    """Returns CPU time in milliseconds and peak RSS in bytes, including terminated child processes."""
    usages = [resource.getrusage(scope) for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    return cpu_seconds * 1000, max(usage.ru_maxrss for usage in usages) * bytes_per_unit


def _create_error_outcome(error, outcome="threw"):
    return {"outcome": outcome, "value": None, "error": describe_error(error)}


def _add_figures(outcome):
    try:
        return {**outcome, "images": collect_figures()}
    except Exception as error:
        return {**(outcome if outcome["error"] else _create_error_outcome(error)), "images": []}


class Guest:
    def __init__(self):
        self._is_interruptible = False
        self._was_interrupted = False
        signal.signal(signal.SIGINT, self._handle_sigint)
        self._channel = Channel()
        self._namespace = prepare_process()
        self._evaluator = Evaluator(self._namespace)
        self._previous_request = None
        self._call_count = 0
        self._start_cpu_ms = 0
        self._final_outcome = None
        suppress_show_warning()
        # atexit runs handlers in reverse order, so this one runs after the job's threads and exit handlers.
        atexit.register(self._send_outcome_at_exit)

    def serve_requests(self):
        encode_line(render_value(self._evaluator.evaluate_code("[1 + 1]", "<code>")), "The value")
        # Excludes the guest's own objects from garbage collection and from the scan in flush_open_files().
        gc.freeze()
        self._channel.send_line(b'{"type":"ready"}\n')
        for request in iter(self._channel.receive_request, None):
            self._start_cpu_ms = _get_usage()[0]
            outcome = _add_figures(self._evaluate_request(request))
            if self._channel.is_forked:
                sys.exit(outcome["error"] and outcome["error"]["stack"])
            if not request["isRepl"]:
                self._final_outcome = outcome
                sys.exit(1 if outcome["error"] else 0)
            self._send_outcome(outcome, is_reusable=True)

    def _handle_sigint(self, _signal_number, _frame):
        if self._is_interruptible:
            self._was_interrupted = True
            raise KeyboardInterrupt

    def _apply_request(self, request):
        apply_settings(request, self._previous_request)
        if request["input"] is not None:
            self._namespace["input"] = request["input"]
        elif self._previous_request and self._previous_request["input"] is not None:
            self._namespace.pop("input", None)
        self._namespace["tools"] = Tools(request["tools"], self._channel)
        self._previous_request = request
        self._call_count += 1
        self._was_interrupted = False

    def _evaluate_request(self, request):
        try:
            self._apply_request(request)
            filename = f"<call {self._call_count}>" if request["isRepl"] else "<code>"
            try:
                self._is_interruptible = True
                value = render_value(self._evaluator.evaluate_code(request["code"], filename))
            finally:
                self._is_interruptible = False
            return {"outcome": "exited", "value": value, "error": None}
        except SystemExit as error:
            # The exit status is the result, so a `done` message is needed only to return figures.
            if "matplotlib.pyplot" in sys.modules:
                exit_status = error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
                exit_fields = {"exitCode": exit_status} if exit_status else {}
                self._final_outcome = _add_figures({"outcome": "exited", "value": None, "error": None, **exit_fields})
            raise
        except BaseException as error:
            return _create_error_outcome(error, "interrupted" if self._was_interrupted and request["isRepl"] else "threw")

    def _send_outcome(self, outcome, is_reusable):
        cpu_ms, peak_rss = _get_usage()
        call_cpu_ms = cpu_ms - self._start_cpu_ms
        fields = {"type": "done", "reusable": is_reusable, "cpuTime": call_cpu_ms, "peakMemory": peak_rss}
        try:
            line = encode_line({**fields, **outcome}, "The value with figures" if outcome["images"] else "The value")
        except ValueError as error:
            line = encode_line({**fields, **_create_error_outcome(error), "images": []}, "The error")
        flush_output()
        self._channel.finish_evaluation(line)

    def _send_outcome_at_exit(self):
        if self._final_outcome and not self._channel.is_forked:
            flush_open_files(self._namespace)
            self._send_outcome(self._final_outcome, is_reusable=False)

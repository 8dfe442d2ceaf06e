"""Makes a pre-warmed process start and exit as `python3 -c` would for this request."""

import gc
import io
import os
import sys
import time
import types


def prepare_process():
    """Returns the namespace of a new, empty `__main__`."""
    sys.argv[:] = ["-c"]
    guest_directory = os.path.dirname(os.path.dirname(__file__))
    sys.path[:] = ["", *(entry for entry in sys.path if entry != guest_directory)]
    # Line buffering, so that a job that is killed at a limit loses no complete line of output.
    sys.stdout.reconfigure(line_buffering=True)
    sys.stderr.reconfigure(line_buffering=True)
    main_module = sys.modules["__main__"] = types.ModuleType("__main__")
    main_module.__builtins__ = sys.modules["builtins"]
    return vars(main_module)


def _get_search_path(request):
    entries = request["env"].get("PYTHONPATH") if request else None
    return [os.path.normpath(os.path.join(request["cwd"], entry)) for entry in entries.split(":")] if entries else []


def apply_settings(request, previous_request):
    """Applies only the settings that differ from `previous_request`, so that a REPL's own changes persist."""
    if not previous_request or request["cwd"] != previous_request["cwd"]:
        os.chdir(request["cwd"])
    if not previous_request or request["umask"] != previous_request["umask"]:
        os.umask(request["umask"])
    env, previous_env = request["env"], previous_request["env"] if previous_request else dict(os.environ)
    for name in previous_env.keys() - env.keys():
        os.environ.pop(name, None)
    os.environ.update((name, value) for name, value in env.items() if value != previous_env.get(name))
    if env.get("TZ") != previous_env.get("TZ"):
        time.tzset()
    if env.get("PYTHONDONTWRITEBYTECODE"):
        sys.dont_write_bytecode = True
    search_path, previous_search_path = _get_search_path(request), _get_search_path(previous_request)
    if search_path != previous_search_path:
        sys.path[1:] = search_path + [entry for entry in sys.path[1:] if entry not in previous_search_path]


def _flush_stream(stream):
    try:
        stream.flush()
    except (AttributeError, OSError, ValueError):
        pass  # The job's code closed or replaced `stream`.


def flush_output():
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        _flush_stream(stream)


def flush_open_files(namespace):
    """Runs finalizers and flushes files: the sandbox may be destroyed after `done`, before interpreter shutdown."""
    for name, value in reversed(list(namespace.items())):
        # A finalizer may still need the modules, classes and functions.
        if not callable(value) and not isinstance(value, types.ModuleType) and hasattr(type(value), "__del__"):
            del namespace[name]
    value = None
    for candidate in gc.get_objects():
        if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            _flush_stream(candidate)

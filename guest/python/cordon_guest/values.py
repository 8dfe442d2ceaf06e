"""Converts values and exceptions to protocol messages."""

import json
import math
import os
import traceback

# These limits must match src/common/guest-messages.ts and src/common/protocol/wire.ts.
MAX_LINE_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 200

# The daemon reads every number as a double.
MAX_EXACT_INTEGER = 2**53
MAX_ERROR_CHARACTERS = 2**16
GUEST_DIRECTORY = os.path.dirname(__file__)


def create_too_large_error(subject):
    return ValueError(f"{subject} exceeds the limit of {MAX_LINE_BYTES >> 20} MB as JSON.")


def encode_line(message, subject):
    # backslashreplace encodes a lone surrogate as its JSON escape sequence.
    line = json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace")
    if len(line) >= MAX_LINE_BYTES:
        raise create_too_large_error(subject)
    return line + b"\n"


def _get_json_keys(mapping):
    """Returns the keys as `json` would serialize them, or None if a key is unsupported or two keys collide."""
    if not all(key is None or isinstance(key, (str, int, float)) for key in mapping):
        return None
    keys = [key if isinstance(key, str) else json.dumps(key) for key in mapping]
    return keys if len(set(keys)) == len(keys) else None


def _convert_to_json(root, subject, format_fallback):
    ancestors = set()
    json_length = 0

    def convert_value(value):
        nonlocal json_length
        # Checked incrementally, because shared references can expand exponentially.
        json_length += len(value) + 2 if isinstance(value, str) else 2
        if json_length > MAX_LINE_BYTES:
            raise create_too_large_error(subject)
        if value is None or isinstance(value, (str, bool)):
            return value
        if isinstance(value, int) and abs(value) <= MAX_EXACT_INTEGER:
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
            item = value.item()
            if isinstance(item, (int, float)):
                return convert_value(item)
        keys = _get_json_keys(value) if isinstance(value, dict) else None
        if keys is None and not isinstance(value, (list, tuple)):
            return convert_value(format_fallback(value, None))
        if id(value) in ancestors:
            return format_fallback(value, "[Circular]")
        if len(ancestors) >= MAX_JSON_DEPTH:
            return format_fallback(value, "[Too deep]")

        ancestors.add(id(value))
        if keys is None:
            json_value = list(map(convert_value, value))
        else:
            json_value = dict(zip(map(convert_value, keys), map(convert_value, value.values())))
        ancestors.remove(id(value))
        return json_value

    return convert_value(root)


def _format_repr(value):
    try:
        return repr(value)
    except Exception as error:
        return f"<{type(value).__name__} whose repr raised {type(error).__name__}: {error}>"


def render_value(value):
    """Returns `value` as JSON data. A nested value that JSON cannot represent becomes its repr()."""
    return _convert_to_json(value, "The value", lambda item, placeholder: placeholder or _format_repr(item))


def convert_tool_argument(value):
    """Returns `value` as JSON data. Raises TypeError if it contains a non-JSON value."""

    def raise_type_error(item, placeholder):
        description = placeholder or _format_repr(item)[:200]
        raise TypeError(f"A tool accepts JSON only, but its argument contains {description}.")

    return _convert_to_json(value, "The tool's argument", raise_type_error)


def _truncate_text(text):
    half_length = MAX_ERROR_CHARACTERS // 2
    return text if len(text) <= MAX_ERROR_CHARACTERS else f"{text[:half_length]}…{text[-half_length:]}"


def describe_error(error):
    exception = traceback.TracebackException(type(error), error, error.__traceback__)
    # The frames before the job's first frame belong to the guest and asyncio.
    job_filenames = ("<code>", "<call ")
    job_indexes = (index for index, frame in enumerate(exception.stack) if frame.filename.startswith(job_filenames))
    del exception.stack[: next(job_indexes, len(exception.stack))]
    pending_exceptions = [exception]
    while pending_exceptions:
        chained_exception = pending_exceptions.pop()
        frames = chained_exception.stack
        frames[:] = [frame for frame in frames if not frame.filename.startswith(GUEST_DIRECTORY)]
        group_members = getattr(chained_exception, "exceptions", None) or ()
        pending_exceptions += filter(None, [chained_exception.__cause__, chained_exception.__context__, *group_members])
    try:
        message = str(error)
    except Exception:
        message = _format_repr(error)
    stack = "".join(exception.format())
    return {"name": type(error).__name__, "message": _truncate_text(message), "stack": _truncate_text(stack)}

"""Runs code in a namespace, and returns the value of its last expression."""

import ast
import linecache
import types

RESULT_VARIABLE = "__cordon_value__"
CO_COROUTINE = 0x80


def _capture_value(body):
    last_statement = body[-1] if body else None
    if isinstance(last_statement, ast.Expr):
        target = ast.copy_location(ast.Name(RESULT_VARIABLE, ast.Store()), last_statement)
        body[-1] = ast.copy_location(ast.Assign([target], last_statement.value), last_statement)
    elif isinstance(last_statement, (ast.With, ast.AsyncWith)):
        _capture_value(last_statement.body)
    elif isinstance(last_statement, ast.If):
        _capture_value(last_statement.body)
        _capture_value(last_statement.orelse)
    elif isinstance(last_statement, (ast.Try, getattr(ast, "TryStar", ast.Try))):
        _capture_value(last_statement.orelse or last_statement.body)
        for handler in last_statement.handlers:
            _capture_value(handler.body)
    elif isinstance(last_statement, getattr(ast, "Match", ())):
        for case in last_statement.cases:
            _capture_value(case.body)


class Evaluator:
    def __init__(self, namespace):
        self._namespace = namespace
        self._loop = None

    def evaluate_code(self, source, filename):
        # Tracebacks and `inspect` read source lines from this cache. An entry with no mtime is never invalidated.
        linecache.cache[filename] = (len(source), None, [line + "\n" for line in source.split("\n")], filename)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        tree = compile(source, filename, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
        _capture_value(tree.body)
        code = compile(tree, filename, "exec", flags, dont_inherit=True)
        try:
            # An event loop runs only if the code has a top-level await, so other code can call asyncio.run().
            coroutine = eval(code, self._namespace)
            if code.co_flags & CO_COROUTINE:
                self._run_until_complete(coroutine)
        finally:
            value = self._namespace.pop(RESULT_VARIABLE, None)
        return self._run_until_complete(value) if isinstance(value, types.CoroutineType) or _is_future(value) else value

    def _run_until_complete(self, awaitable):
        import asyncio

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = asyncio.ensure_future(awaitable)
        loop = task.get_loop()
        try:
            return loop.run_until_complete(task)
        except (KeyboardInterrupt, SystemExit):
            # Cancels the task, which would otherwise resume during the next call.
            if task.cancel():
                loop.run_until_complete(asyncio.wait([task]))
            if not task.cancelled():
                task.exception()
            raise


def _is_future(value):
    return hasattr(type(value), "_asyncio_future_blocking")

"""The `python` guest: runs Python in its own process, once or as a REPL."""

import sys

# This directory is read-only in a sandbox, where writing bytecode would be reported as a denial for the job.
previous_dont_write_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
from cordon_guest.guest import Guest

sys.dont_write_bytecode = previous_dont_write_bytecode
Guest().serve_requests()

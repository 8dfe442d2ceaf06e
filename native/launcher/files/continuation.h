/* Continues a call that the broker cannot emulate in the job's thread, on the target of a redirect if one applies. */
#pragma once
#include "resolver.h"

/*
 * `target` is the result of resolving `path`, the call's path argument. For execve(), the interpreter of a script is
 * redirected too. Returns CONTINUE_SYSCALL, RESPONSE_SENT or a negative errno.
 */
long continue_call(const Notification *call, const char *path, const Target *target);

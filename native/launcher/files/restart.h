/*
 * Restarts a call with other arguments. This is for the calls that only the job's own thread can make, such as chdir()
 * and execve(). The supervisor traces the thread for the duration of the call. The job can alter the new arguments, so
 * they must not be relied on for confinement.
 */
#pragma once
#include "../notification.h"

/*
 * Points argument `path_index` at `path`. Unless `argv_count` is 0, also points the next argument at a copy of the
 * call's argv in which `argv` replaces the first element. Returns RESPONSE_SENT or a negative errno, which is -EACCES
 * if the thread cannot be traced.
 */
long restart_call(const Notification *call, int path_index, const char *path, const char *const *argv, int argv_count);

/* Called while the thread is stopped. `call` is no longer a valid notification. */
typedef void ReturnListener(const Notification *call, long result);

/* Restarts the call unchanged, and calls `on_return` before the thread resumes. Returns as restart_call() does. */
long trace_call(const Notification *call, ReturnListener *on_return);

/* Whether `call` is the repetition of a call that was passed to restart_call() or trace_call(). */
bool is_restarted_call(const Notification *call);

/* Handles a result of waitpid(). Returns true if `status` is a stop of a traced thread, and not an exit. */
bool handle_trace_event(pid_t thread_id, int status);

/* Makes the daemon save a path's state before a job changes it, unless the job created that file or its directory. */
#pragma once
#include "resolver.h"
#include "zones.h"

/*
 * `intent` is "create", "metadata", "move", "write" or "remove". Returns 0, or a negative errno if the change must not
 * be made.
 */
long preserve_target(const Target *target, const Classification *classification, const char *intent);

/*
 * Call before changing the content or the permissions of `target`. If it has a hard link that the job may not write,
 * the daemon replaces it with a copy. Returns 0, RETRY_SYSCALL or a negative errno.
 */
long detach_hard_link(const Target *target, const Classification *classification);

/* Records that the job created `name` in `directory_fd`. An empty `name` is the descriptor's own file. */
void record_creation(int directory_fd, const char *name);

/* Makes the daemon start a new recording with the files that are open for writing, and end the current one. */
void rotate_recording(void);

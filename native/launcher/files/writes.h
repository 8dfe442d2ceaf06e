/*
 * Tracks the files that a job writes or unlinks in guarded roots until they are closed, since write() and close() are
 * not intercepted. It measures the job's disk usage, and reports the credential files that the job wrote.
 */
#pragma once
#include "resolver.h"
#include "zones.h"

/* A `limit_bytes` of 0 disables the limit. `reserve_bytes` must stay free on the file system. */
void set_disk_limit(long limit_bytes, long reserve_bytes);

/* Takes ownership of `fd`, an O_PATH descriptor of a regular file. `status` is from before the call. */
void track_file(int fd, const struct stat *status, Inspection inspection);

/* Like track_file(), for a file that is about to be unlinked. `status` is from before preserve_target(). */
void track_unlinked_file(int fd, const struct stat *status);

/* Calls `visit` with the O_PATH descriptor of each tracked file. */
void visit_tracked_files(void (*visit)(int fd, const struct stat *status));

void add_disk_growth(long byte_count);

/* Whether the job's disk usage can grow by `byte_count` within the limit. */
bool has_disk_space(long byte_count);

/* Measures every tracked file, and stops tracking those that are closed. */
void sweep_tracked_files(void);

/* Sweeps if the interval has elapsed. Returns the milliseconds until the next poll, or -1 if no file is tracked. */
int poll_tracked_files(void);

/* open(), openat() and creat(). */
#pragma once
#include "access.h"

long emulate_open(const Notification *call, int directory_fd, uint64_t address, int flags, mode_t mode);

/* Checks and opens a resolved target. Returns a descriptor, a negative errno, RETRY_SYSCALL or DEFER_SYSCALL. */
long open_file(const Notification *call, const Target *target, int flags, mode_t mode);

/* While `directory` is not empty, calls that would add a file to it fail with ENOSPC. */
void set_full_directory(const char *directory);

/* Sets the caller's umask, before a call that creates the target with `mode`. Returns 0, or a negative errno. */
long prepare_creation(const Notification *call, const Target *target, const Classification *classification,
                      mode_t mode);

/* Completes the FIFO opens whose other end is open. Returns the milliseconds until the next attempt, or -1. */
int poll_fifo_opens(void);

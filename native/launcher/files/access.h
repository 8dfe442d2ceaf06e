/* The access check that every emulated call runs between resolving its path and operating on it. */
#pragma once
#include "daemon.h"
#include "resolver.h"
#include "zones.h"

/* The call must be resolved again, because the lock was released or the entry was replaced. */
#define RETRY_SYSCALL (-5002L)
/* The call must be retried later, because it would block on a lease. */
#define DEFER_SYSCALL (-5003L)

/*
 * All brokers of one workspace lock `lock_fd` from resolving a path to operating on it. The lock is exclusive for a
 * change that the daemon checks, so no path is renamed between the verdict and the change.
 */
void configure_access(int lock_fd, bool should_explain, bool shares_processes);
void acquire_shared_lock(void);
/* Returns 0 if the lock was exclusive already, and otherwise RETRY_SYSCALL. */
long acquire_exclusive_lock(void);
void release_lock(void);

/* Whether denied reads are also reported, for `explain`. */
bool is_explaining(void);

/* Whether /dev/pts is the host's. */
bool shares_host_terminals(void);

/* Reads and resolves a path argument. With `allows_empty`, an empty path names `directory_fd` itself. */
long resolve_argument(const Notification *call, int directory_fd, uint64_t address, LastComponent last_mode,
                      bool allows_empty, Target *target);

/*
 * Opens an existing target, and verifies that it is still the inode that was resolved. `flags` must have O_PATH or
 * O_NONBLOCK. Returns a descriptor, a negative errno, or RETRY_SYSCALL.
 */
long open_verified_fd(const Target *target, int flags);

/* Returns 0, or a negative errno if the target is outside the sandbox's roots. */
long classify_target(const Target *target, Access access, Classification *classification);

/*
 * Queries the daemon if `inspection` covers the target or the target is unreadable. `open_fd` is the target opened for
 * reading, or -1. Returns a verdict.
 */
long inspect_content(const Notification *call, Query query, const Target *target, Inspection inspection, int open_fd);

/* Queries the daemon, with the lock exclusive for ACCESS_WRITE. Returns a verdict or RETRY_SYSCALL. */
long request_verdict(const Notification *call, Query query, Access access, Response *response);

/* Classifies the target, and requests a verdict if its path has a trigger. Returns a verdict or RETRY_SYSCALL. */
long check_name(const Notification *call, Query query, Access access, const Target *target,
                Classification *classification, Response *response);

/* check_name(), then inspect_content() where the zone requires it. */
long check_access(const Notification *call, Query query, Access access, const Target *target,
                  Classification *classification, Response *response);

/* Reports a denied call. Under `explain`, also reports successful writes. Returns `result`. */
long report_result(const char *operation, long flags, const Target *target, long result);

/* Reports the symlink at `path`, so that the daemon extends its rules to its target. */
void report_symlink(const Notification *call, const char *path);

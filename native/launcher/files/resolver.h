/* Resolves a job's path as the kernel would for the job, on the broker's own copy of it. */
#pragma once
#include "../notification.h"
#include <limits.h>
#include <sys/stat.h>

/* A directory entry. The descriptor pins its directory, so no later symlink or rename redirects an operation on it. */
typedef struct {
  int directory_fd;        /* If `name` is empty, it is the file itself. */
  char name[NAME_MAX + 2]; /* One extra byte for the slash that get_entry_name() appends. */
  char path[PATH_MAX]; /* Absolute, with no symlink. A pipe or a socket has its /proc link text, such as pipe:[7]. */
  bool has_trailing_slash, exists, is_parent_missing;
  bool is_redirected; /* A redirect changed the lookup, so the kernel might resolve the same path to another file. */
  struct stat status;
} Target;

void close_target(Target *target);

/* Declares a Target that is closed when it goes out of scope. */
#define SCOPED_TARGET(variable)                                                                                        \
  __attribute__((cleanup(close_target))) Target variable;                                                              \
  (variable).directory_fd = -1

typedef enum {
  LAST_ENTRY,     /* mkdir, unlink, rename: a final symlink is never followed */
  LAST_NO_FOLLOW, /* lstat, O_NOFOLLOW: it is followed only before a trailing slash */
  LAST_FOLLOW,
} LastComponent;

/* Called with the path of each symlink before it is followed. */
typedef void SymlinkListener(const Notification *call, const char *path);

/* Called with each result, including one that lacks a parent. Returns true if it has changed the path's entries. */
typedef bool TargetListener(const Target *target);

/* Call it after fork(). */
void configure_resolver(SymlinkListener *symlink_listener, TargetListener *target_listener);

/*
 * An empty `path` names `directory_fd` itself. If `call` is NULL, `path` must be absolute, and a symlink in /proc gives
 * ELOOP. Returns 0 or a negative errno.
 */
long resolve_path(const Notification *call, int directory_fd, const char *path, LastComponent last_mode,
                  Target *target);

/* Stores in `text`, of PATH_MAX bytes, the symlink's text as the job would read it. Returns its length or -errno. */
long read_symlink(const Notification *call, const Target *target, char *text);

/* Whether the path has a trailing slash, and names a file that is not a directory. */
bool has_invalid_trailing_slash(const Target *target);

/* The name with its trailing slash, for system calls that never follow their last component. */
const char *get_entry_name(Target *target);

/* Opens the entry without following a symlink. Returns a descriptor, or -1 with errno set. */
int open_target(const Target *target, int flags, mode_t mode);

typedef struct {
  char text[32];
} FdPath;

/* Returns /proc/self/fd/N, with which a path-based system call can operate on an O_PATH descriptor. */
FdPath get_fd_path(int fd);

/* Reopens the file of `fd`, even if it was renamed. Returns a descriptor, or -1 with errno set. */
int reopen_fd(int fd, int flags, mode_t mode);

/* Whether `path` is `directory` or a descendant of it. */
bool is_within(const char *path, const char *directory);

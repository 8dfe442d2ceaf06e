/* Reads the state and the descriptors of the thread that made a call, through /proc and a pidfd. */
#pragma once
#include "../notification.h"

typedef struct {
  char name[64]; /* Controlled by the job, so it must never grant access. */
  pid_t process_id;
  mode_t umask;
} Caller;

bool read_caller(const Notification *call, Caller *caller);

/* Sets the broker's umask to the thread's. A cache would need to intercept umask(), which could then get EINTR. */
bool adopt_caller_umask(const Notification *call);

/* Opens the thread's controlling terminal, as /dev/tty would. Returns a descriptor, or -1 with errno set. */
int open_caller_terminal(const Notification *call, int flags);

/* Reads the offset and the open flags of one of the thread's descriptors. */
bool read_caller_fd(const Notification *call, int fd, long long *offset, unsigned *flags);

/* Reads the N of /dev/pts/N, if the thread's `fd` is a pseudo-terminal master. */
bool read_caller_terminal_index(const Notification *call, int fd, long long *index);

/* Returns a duplicate or an O_PATH descriptor of the thread's `fd`, which may be AT_FDCWD, or -1 with errno set. */
int open_caller_fd(const Notification *call, int fd);

/* Duplicates the thread's `fd`. Returns -1 with errno set, for example if a container denies pidfd_getfd(). */
int duplicate_caller_fd(const Notification *call, int fd);

/* The paths that a job bound its Unix sockets to, where the broker passed the kernel another path. */
#pragma once
#include "../notification.h"
#include <sys/un.h>

/* Replaces a host path in `address` with the job's. Returns the new length of the address, or 0 if it is unchanged. */
int convert_unix_address(struct sockaddr_un *address);

void record_socket_name(int fd, const char *path);

/* Emulates getsockname() and getpeername(). `inode` is 0 unless the descriptor is a socket. May return
 * CONTINUE_SYSCALL. */
long emulate_unix_name(const Notification *call, ino_t inode);

/* UDP between the processes of a sandbox that shares the host's network namespace. */
#pragma once
#include "state.h"

/* The start of the descriptor range for which seccomp.yaml sends writes and receives to the broker. */
#define FIRST_DATAGRAM_FD 832

/* Makes a new UDP socket unable to send, and to receive from outside loopback. A job can undo neither. */
bool confine_datagram_socket(int fd);

/* These update `state`, which the caller stores. `fd` is -1 if the broker cannot duplicate the socket. */
long connect_datagram_socket(int fd, SocketState *state, const Address *address);
long emulate_send(const Notification *call, int fd, SocketState *state);

/* Returns the size of the data, or a negative errno. `header` has the job's pointers. `buffer`, if not NULL, replaces
 * its vector. */
long read_message_data(const Notification *call, const struct msghdr *header, const struct iovec *buffer, char *data,
                       size_t capacity);

#pragma once

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_FDS 8
#define CONTROL_FD 3 /* packet socket: requests to init, and descriptors in both directions */
#define EVENT_FD 4   /* stream socket: results and events from init */

#ifdef __APPLE__
#define MAX_PACKET_BYTES (512 << 10) /* a packet can contain a Seatbelt profile */
#define WAIT_ALL_CHILDREN 0
#define MAXRSS_PER_KILOBYTE 1024
#else
#include <sys/syscall.h>
#define MAX_PACKET_BYTES (128 << 10)
#define WAIT_ALL_CHILDREN __WALL
#define MAXRSS_PER_KILOBYTE 1
#endif

_Noreturn void exit_with_errno(const char *context);
bool streq(const char *a, const char *b);
void consume_signal(int signal_fd);

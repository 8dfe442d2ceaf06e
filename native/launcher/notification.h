#pragma once
#include "common.h"

/* A handler returns the call's result, a negative errno, or one of these. */
enum {
  CONTINUE_SYSCALL = -5000, /* the kernel checks and executes the call */
  RESPONSE_SENT = -5001,    /* the handler has responded, or will respond later */
};

/* A filter selects a range of this many descriptors with one mask. */
#define FD_RANGE_SIZE 64

typedef struct {
  int listener;
  uint64_t id;
  pid_t pid;
  long nr;
  const unsigned long long *args;
} Notification;

typedef struct {
  char text[48];
} JobFdPath;

JobFdPath get_job_fd_path(const Notification *call, int fd);
bool is_notification_valid(const Notification *call);
int read_job_memory(const Notification *call, uint64_t address, void *buffer, size_t size_bytes);
int write_job_memory(const Notification *call, uint64_t address, const void *data, size_t size_bytes);
int write_socket_name(const Notification *call, const void *address, int size_bytes);
int read_unverified_path(const Notification *call, uint64_t address, char *path);
int read_job_path(const Notification *call, uint64_t address, char *path);
long inject_fd(const Notification *call, int fd, bool close_on_exec);
long inject_fd_in_range(const Notification *call, int fd, int first_fd, bool close_on_exec);
void send_result(const Notification *call, long result);

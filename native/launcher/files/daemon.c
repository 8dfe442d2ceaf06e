#include "daemon.h"
#include "caller.h"

static int channel, response_socket;

void connect_daemon(int channel_fd, int response_fd) {
  channel = channel_fd;
  response_socket = response_fd;
}

long query_daemon(const Notification *call, Query query, int content_fd, Response *response) {
  Caller caller = {.name = ""};
  if (call && !read_caller(call, &caller)) return -ESRCH;
  if (content_fd >= 0) {
    int copy_fd = fcntl(content_fd, F_DUPFD_CLOEXEC, 0);
    if (copy_fd < 0) return -errno;
    send_fd(response_socket, copy_fd);
  }
  /* The umask applies to a new file, and not to chmod(). */
  if (!streq(query.operation, "modify")) query.mode &= ~caller.umask;
  send_message(channel, "ssssnnnsn", "query", query.operation, query.path, query.argument ? query.argument : "",
               query.flags, query.mode, (long)caller.process_id, caller.name, (long)(content_fd >= 0));

  int fds[MAX_FDS], fd_count = receive_fds(response_socket, &response->fields, fds);
  /* Rules cannot be checked without the daemon. After this exit the kernel fails intercepted calls with ENOSYS. */
  if (fd_count < 0) _exit(125);
  response->fd = fd_count > 0 ? fds[0] : -1;
  return read_long(&response->fields);
}

void report_operation(const char *operation, long flags, const char *state, const char *path) {
  send_message(channel, "snss", operation, flags, state, path);
}

/* Accesses the memory, descriptors and paths of the job that triggered a seccomp notification. */
#include "notification.h"
#include "common.h"
#include "process.h"
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#define SHORT_PATH_BYTES 256

/*
 * The job can die and its pid can be reused at any time. Call this after each access by pid and before using the
 * result: see seccomp_unotify(2).
 */
bool is_notification_valid(const Notification *call) {
  return ioctl(call->listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &call->id) == 0;
}

JobFdPath get_job_fd_path(const Notification *call, int fd) {
  JobFdPath path;
  snprintf(path.text, sizeof path.text, "/proc/%d/fd/%d", call->pid, fd);
  return path;
}

/* Copies exactly `size_bytes` bytes from the job. Returns 0 or a negative errno. */
int read_job_memory(const Notification *call, uint64_t address, void *buffer, size_t size_bytes) {
  ssize_t byte_count = read_process_memory(call->pid, address, buffer, size_bytes);
  if (byte_count < 0) return -errno;
  if ((size_t)byte_count < size_bytes) return -EFAULT;
  return is_notification_valid(call) ? 0 : -ESRCH;
}

/* Copies exactly `size_bytes` bytes to the job. Returns 0 or a negative errno. */
int write_job_memory(const Notification *call, uint64_t address, const void *data, size_t size_bytes) {
  if (!is_notification_valid(call)) return -ESRCH;
  return write_process_memory(call->pid, address, data, size_bytes) ? 0 : -EFAULT;
}

/* Returns `address` from the job's getsockname() or getpeername(), truncated to its buffer. */
int write_socket_name(const Notification *call, const void *address, int size_bytes) {
  int capacity, result = read_job_memory(call, call->args[2], &capacity, sizeof capacity);
  if (result < 0 || capacity < 0) return result < 0 ? result : -EINVAL;
  result = write_job_memory(call, call->args[1], address, capacity < size_bytes ? capacity : size_bytes);
  return result < 0 ? result : write_job_memory(call, call->args[2], &size_bytes, sizeof size_bytes);
}

/* Like read_job_path(), but the caller must check is_notification_valid() before it acts on `path`. */
int read_unverified_path(const Notification *call, uint64_t address, char *path) {
  /* Most paths are short, and every page that is read must be pinned first. */
  ssize_t byte_count = read_process_memory(call->pid, address, path, SHORT_PATH_BYTES);
  if (byte_count == SHORT_PATH_BYTES && !memchr(path, 0, byte_count))
    byte_count = read_process_memory(call->pid, address, path, PATH_MAX);
  if (byte_count < 0) return -errno;
  if (!memchr(path, 0, byte_count)) return byte_count == PATH_MAX ? -ENAMETOOLONG : -EFAULT;
  return 0;
}

/* Copies a path from the job into `path`, which has PATH_MAX bytes. Returns 0 or a negative errno. */
int read_job_path(const Notification *call, uint64_t address, char *path) {
  int result = read_unverified_path(call, address, path);
  return result < 0 || is_notification_valid(call) ? result : -ESRCH;
}

/* The duplicate replaces `job_fd`, or gets the lowest unused number if that is negative. */
static long inject_fd_at(const Notification *call, int fd, int job_fd, bool close_on_exec) {
  struct seccomp_notif_addfd addfd_request = {
      .id = call->id, .flags = SECCOMP_ADDFD_FLAG_SEND, .srcfd = fd, .newfd_flags = close_on_exec ? O_CLOEXEC : 0};
  if (job_fd >= 0) addfd_request.flags |= SECCOMP_ADDFD_FLAG_SETFD, addfd_request.newfd = job_fd;
  return ioctl(call->listener, SECCOMP_IOCTL_NOTIF_ADDFD, &addfd_request) < 0 ? -errno : RESPONSE_SENT;
}

/* Installs a duplicate of `fd` in the job and returns it as the result of `call`. */
long inject_fd(const Notification *call, int fd, bool close_on_exec) {
  return inject_fd_at(call, fd, -1, close_on_exec);
}

static bool is_fd_unused(const Notification *call, int fd) {
  struct stat status;
  return lstat(get_job_fd_path(call, fd).text, &status) && errno == ENOENT;
}

/* Like inject_fd(), but prefers a number in the range that starts at `first_fd`. */
long inject_fd_in_range(const Notification *call, int fd, int first_fd, bool close_on_exec) {
  /* If the lower numbers are in use, another thread may be about to get one in the range, which would be replaced. */
  int job_fd = is_fd_unused(call, first_fd - 1) ? first_fd + FD_RANGE_SIZE - 1 : -1;
  while (job_fd >= first_fd && !is_fd_unused(call, job_fd)) job_fd--;
  /* RLIMIT_NOFILE may be below the range. */
  if (job_fd >= first_fd && inject_fd_at(call, fd, job_fd, close_on_exec) == RESPONSE_SENT) return RESPONSE_SENT;
  return inject_fd(call, fd, close_on_exec);
}

/* Responds to `call` with a handler's `result`. */
void send_result(const Notification *call, long result) {
  struct seccomp_notif_resp response = {.id = call->id};
  if (result == CONTINUE_SYSCALL) response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
  else if (result < 0) response.error = (int)result;
  else response.val = result;
  if (result != RESPONSE_SENT) ioctl(call->listener, SECCOMP_IOCTL_NOTIF_SEND, &response);
}

/* Opens and closes file descriptors. */
#include "descriptors.h"
#include "common.h"
#include <linux/openat2.h>

void close_fds_from(int fd) {
  if (syscall(SYS_close_range, fd, ~0U, 0) < 0) exit_with_errno("close_range (Linux 5.14 or newer is needed)");
}

int open_resolved_fd(int directory_fd, const char *path, uint64_t flags, uint64_t mode, uint64_t resolve) {
  struct open_how how = {.flags = flags | O_CLOEXEC, .mode = mode, .resolve = resolve};
  return syscall(SYS_openat2, directory_fd, path, &how, sizeof how);
}

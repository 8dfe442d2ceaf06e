/* Closes file descriptors. */
#include "../descriptors.h"
#include "../common.h"
#include <libproc.h>

void close_fds_from(int first_fd) {
  struct proc_fdinfo open_fds[1024];
  for (bool has_closed_fd = true; has_closed_fd;) {
    int size_bytes = proc_pidinfo(getpid(), PROC_PIDLISTFDS, 0, open_fds, sizeof open_fds);
    if (size_bytes <= 0) exit_with_errno("proc_pidinfo");
    has_closed_fd = false;
    for (size_t index = 0; index < size_bytes / sizeof *open_fds; index++)
      if (open_fds[index].proc_fd >= first_fd && close(open_fds[index].proc_fd) == 0) has_closed_fd = true;
  }
}

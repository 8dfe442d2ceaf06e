#include "terminals.h"
#include "caller.h"
#include <sys/ioctl.h>
#include <sys/sysmacros.h>

/* The host and all sandboxes share kernel.pty.max, which is 4096 by default. */
#define MAX_TERMINALS 256

static int terminal_fds[MAX_TERMINALS];
static int terminal_count;

/* The kernel unlinks a terminal when its master is closed. */
static bool get_live_status(int fd, struct stat *status) { return fstat(fd, status) == 0 && status->st_nlink > 0; }

static bool is_device(const Target *target) { return target->exists && S_ISCHR(target->status.st_mode); }

bool is_terminal_multiplexer(const Target *target) {
  return is_device(target) && target->status.st_rdev == makedev(5, 2);
}

long create_terminal(const Target *multiplexer, int flags) {
  struct stat status;
  for (int index = terminal_count; index-- > 0;) {
    if (get_live_status(terminal_fds[index], &status)) continue;
    close(terminal_fds[index]);
    terminal_fds[index] = terminal_fds[--terminal_count];
  }
  if (terminal_count == MAX_TERMINALS) return -ENOSPC;
  int master_fd = open_target(multiplexer, (flags & ~(O_CREAT | O_TRUNC)) | O_NOCTTY, 0);
  if (master_fd < 0) return -errno;
  int terminal_fd = ioctl(master_fd, TIOCGPTPEER, O_PATH | O_CLOEXEC);
  if (terminal_fd < 0) return close(master_fd), -ENOSPC;
  terminal_fds[terminal_count++] = terminal_fd;
  return master_fd;
}

int find_terminal(const Target *target) {
  struct stat status;
  for (int index = 0; index < terminal_count && is_device(target); index++)
    if (get_live_status(terminal_fds[index], &status) && status.st_dev == target->status.st_dev &&
        status.st_rdev == target->status.st_rdev)
      return terminal_fds[index];
  return -1;
}

long emulate_open_peer(const Notification *call) {
  long long index;
  char path[32];
  SCOPED_TARGET(target);
  if (!read_caller_terminal_index(call, (int)call->args[0], &index)) return CONTINUE_SYSCALL;
  snprintf(path, sizeof path, "/dev/pts/%lld", index);
  int terminal_fd = resolve_path(call, AT_FDCWD, path, LAST_FOLLOW, &target) == 0 ? find_terminal(&target) : -1;
  if (terminal_fd < 0) return CONTINUE_SYSCALL;
  int flags = (int)call->args[2], fd = reopen_fd(terminal_fd, (flags & (O_ACCMODE | O_NONBLOCK)) | O_NOCTTY, 0);
  if (fd < 0) return -errno;
  long result = inject_fd(call, fd, flags & O_CLOEXEC);
  close(fd);
  return result;
}

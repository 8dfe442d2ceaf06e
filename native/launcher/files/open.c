#include "open.h"
#include "../descriptors.h"
#include "caller.h"
#include "history.h"
#include "terminals.h"
#include "writes.h"
#include <linux/openat2.h>
#include <poll.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>

#define MAX_FIFO_OPENS 256
#define FIFO_RETRY_MS 2

/* A blocking open of a FIFO. The broker never blocks, so it defers the response until the other end is open. */
typedef struct {
  Notification call; /* Only `listener` and `id` */
  int fd;            /* O_PATH for a writer, and a non-blocking descriptor for a reader */
  int flags;
} FifoOpen;

static FifoOpen fifo_opens[MAX_FIFO_OPENS];
static int fifo_open_count;
static char *full_directory;

void set_full_directory(const char *directory) {
  free(full_directory);
  full_directory = *directory ? strdup(directory) : NULL;
}

static bool is_disk_full(const Target *target, const Classification *classification) {
  if (full_directory && strncmp(target->path, full_directory, strlen(full_directory)) == 0) return true;
  return classification->is_metered && !has_disk_space(1);
}

long prepare_creation(const Notification *call, const Target *target, const Classification *classification,
                      mode_t mode) {
  if (target->exists) return 0;
  if (is_disk_full(target, classification)) return -ENOSPC;
  return !(mode & 0777) || adopt_caller_umask(call) ? 0 : -ESRCH;
}

static bool is_write_open(int flags) { return (flags & O_ACCMODE) != O_RDONLY || flags & (O_CREAT | O_TRUNC); }

static bool is_named_fifo(const Target *target) {
  return target->exists && S_ISFIFO(target->status.st_mode) && *target->path == '/';
}

static bool is_blocking_fifo_open(const Target *target, int flags) {
  return is_named_fifo(target) && !(flags & (O_NONBLOCK | O_EXCL | O_DIRECTORY)) && (flags & O_ACCMODE) != O_RDWR;
}

/* A read-only mount does not prevent writes to a FIFO. */
static bool is_on_read_only_mount(const Target *target) {
  struct statvfs mount_status;
  return fstatvfs(target->directory_fd, &mount_status) || mount_status.f_flag & ST_RDONLY;
}

/* An open for writing may truncate, so the inode is verified first and then opened through its descriptor. */
static long open_writable_fd(const Target *target, int flags, mode_t mode) {
  long path_fd = open_verified_fd(target, O_PATH);
  if (path_fd < 0) return path_fd;
  int fd = reopen_fd((int)path_fd, flags, mode);
  long result = fd < 0 ? -errno : fd;
  close(path_fd);
  return result;
}

/* O_NONBLOCK prevents the broker from blocking on a lease, a device, or a FIFO that has replaced the file. */
static long open_existing_file(const Target *target, int flags, mode_t mode) {
  int open_flags = flags | O_NONBLOCK | O_NOCTTY;
  long fd = is_write_open(flags) ? open_writable_fd(target, open_flags, mode) : open_verified_fd(target, open_flags);
  if (flags & O_NONBLOCK) return fd;
  if (fd >= 0) fcntl(fd, F_SETFL, flags);
  return fd == -EWOULDBLOCK && S_ISREG(target->status.st_mode) ? DEFER_SYSCALL : fd;
}

/* Returns a descriptor, a negative errno, RETRY_SYSCALL or DEFER_SYSCALL. */
static long open_file_by_type(const Notification *call, const Target *target, int flags, mode_t mode) {
  if (!target->exists) {
    int fd = open_target(target, flags | O_NOCTTY | O_EXCL, mode);
    return fd >= 0 ? fd : errno == EEXIST ? RETRY_SYSCALL : -errno;
  }
  if (S_ISCHR(target->status.st_mode) && target->status.st_rdev == makedev(5, 0)) {
    int fd = open_caller_terminal(call, flags);
    return fd >= 0 ? fd : -errno;
  }
  if (is_blocking_fifo_open(target, flags))
    return open_verified_fd(target, (flags & O_ACCMODE) == O_RDONLY ? O_RDONLY | O_NONBLOCK : O_PATH);
  return open_existing_file(target, flags, mode);
}

long open_file(const Notification *call, const Target *target, int flags, mode_t mode) {
  bool is_write = is_write_open(flags), is_temporary = (flags & O_TMPFILE) == O_TMPFILE;
  if (flags & O_CREAT && target->has_trailing_slash) return -EISDIR;
  if (shares_host_terminals() && is_terminal_multiplexer(target)) return create_terminal(target, flags);
  int terminal_fd = find_terminal(target);
  if (terminal_fd >= 0) return (terminal_fd = reopen_fd(terminal_fd, flags | O_NOCTTY, 0)) < 0 ? -errno : terminal_fd;
  Classification classification;
  Response response;
  Query query = {is_write && !is_temporary ? "write" : "read", target->path, NULL, flags, mode};
  /* A plain read is inspected through the job's own descriptor, which saves an open. */
  bool inspects_after_open = !is_write && !(flags & O_DIRECT);
  Access access = is_write ? ACCESS_WRITE : ACCESS_READ;
  long result = inspects_after_open ? check_name(call, query, access, target, &classification, &response)
                                    : check_access(call, query, access, target, &classification, &response);
  if (result != VERDICT_ALLOW) return result == VERDICT_FILE ? response.fd : result;

  if (!target->exists && !(flags & O_CREAT)) return -ENOENT;
  bool is_regular = is_temporary || !target->exists || S_ISREG(target->status.st_mode);
  if (is_write && is_regular && !(flags & O_TRUNC && target->exists) && is_disk_full(target, &classification))
    return -ENOSPC;
  if (is_temporary && !adopt_caller_umask(call)) return -ESRCH;
  if ((result = prepare_creation(call, target, &classification, mode)) < 0) return result;
  if (is_write && is_named_fifo(target) && is_on_read_only_mount(target)) return -EACCES;
  bool is_changing = !is_temporary && is_regular && (!target->exists || (flags & (O_ACCMODE | O_TRUNC)) != O_RDONLY);
  if (is_changing && !(target->exists && flags & O_EXCL) &&
      ((result = detach_hard_link(target, &classification)) < 0 ||
       (result = preserve_target(target, &classification, "write")) < 0))
    return result;

  long fd = open_file_by_type(call, target, flags, mode);
  if (inspects_after_open && fd >= 0 &&
      (result = inspect_content(call, query, target, classification.inspection, (int)fd)) != VERDICT_ALLOW) {
    close((int)fd);
    return result;
  }
  struct stat fd_status;
  if (fd < 0 || !classification.is_metered || !is_write || fstat(fd, &fd_status) || !S_ISREG(fd_status.st_mode))
    return fd;
  int tracked_fd = reopen_fd((int)fd, O_PATH, 0);
  if (tracked_fd < 0) {
    close(fd);
    return -ENFILE;
  }
  if (target->exists && !is_temporary) fd_status.st_blocks = target->status.st_blocks;
  else record_creation((int)fd, "");
  track_file(tracked_fd, &fd_status, classification.inspection);
  return fd;
}

/* tee() consumes no data. On an empty pipe it returns 0 without a writer, and fails with EAGAIN with one. */
static bool has_had_writer(int fd) {
  int pipe_fds[2];
  if (poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) > 0 || pipe2(pipe_fds, O_CLOEXEC)) return true;
  bool has_writer = tee(fd, pipe_fds[1], 1, SPLICE_F_NONBLOCK) != 0;
  close(pipe_fds[0]);
  close(pipe_fds[1]);
  return has_writer;
}

/* Returns false if the other end of the FIFO is not open yet. */
static bool complete_fifo_open(const FifoOpen *fifo_open) {
  if (!is_notification_valid(&fifo_open->call)) return true;
  bool is_reader = (fifo_open->flags & O_ACCMODE) == O_RDONLY;
  if (is_reader && !has_had_writer(fifo_open->fd)) return false;
  int fd = is_reader ? dup(fifo_open->fd) : reopen_fd(fifo_open->fd, O_WRONLY | O_NONBLOCK, 0);
  if (fd < 0 && errno == ENXIO) return false;
  if (fd < 0 || fcntl(fd, F_SETFL, fifo_open->flags & O_APPEND)) send_result(&fifo_open->call, -errno);
  else send_result(&fifo_open->call, inject_fd(&fifo_open->call, fd, fifo_open->flags & O_CLOEXEC));
  if (fd >= 0) close(fd);
  return true;
}

int poll_fifo_opens(void) {
  for (int index = fifo_open_count; index-- > 0;) {
    if (!complete_fifo_open(&fifo_opens[index])) continue;
    close(fifo_opens[index].fd);
    fifo_opens[index] = fifo_opens[--fifo_open_count];
  }
  return fifo_open_count > 0 ? FIFO_RETRY_MS : -1;
}

/* Responds to `call` with `fd`, and closes it. */
static long move_fd(const Notification *call, int fd, int flags) {
  long result = inject_fd(call, fd, flags & O_CLOEXEC);
  close(fd);
  return result;
}

/*
 * Opens a regular file in a system root for reading, with no lock and one lookup: no rule applies there, and no job can
 * rename anything. Returns a descriptor, -ENOENT, or RETRY_SYSCALL if `path` needs the full check.
 */
static long open_system_file(const char *path, int flags) {
  if (flags & ~(O_CLOEXEC | O_NOCTTY | O_NOFOLLOW) || is_explaining() || !is_in_system_root(path)) return RETRY_SYSCALL;
  int fd = open_resolved_fd(AT_FDCWD, path, O_RDONLY | O_NONBLOCK | O_NOCTTY, 0, RESOLVE_NO_SYMLINKS);
  if (fd < 0) return errno == ENOENT ? -ENOENT : RETRY_SYSCALL;
  struct stat status;
  /* An empty file may belong to a procfs, which resolve_path() checks. */
  if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && status.st_size > 0 && !fcntl(fd, F_SETFL, 0)) return fd;
  close(fd);
  return RETRY_SYSCALL;
}

long emulate_open(const Notification *call, int directory_fd, uint64_t address, int flags, mode_t mode) {
  char path[PATH_MAX];
  long result = read_job_path(call, address, path);
  if (result < 0 || !*path) return result < 0 ? result : -ENOENT;
  long system_fd = open_system_file(path, flags);
  if (system_fd != RETRY_SYSCALL) return system_fd < 0 ? system_fd : move_fd(call, (int)system_fd, flags);

  bool is_exclusive = flags & O_CREAT && flags & O_EXCL;
  SCOPED_TARGET(target);
  LastComponent last_mode = is_exclusive ? LAST_ENTRY : flags & O_NOFOLLOW ? LAST_NO_FOLLOW : LAST_FOLLOW;
  acquire_shared_lock();
  result = resolve_path(call, directory_fd, path, last_mode, &target);
  if (result == 0) result = open_file(call, &target, flags, mode);
  report_result(is_write_open(flags) ? "open" : "read", flags, &target, result);
  if (result < 0) return result;

  int fd = (int)result;
  struct stat fd_status;
  if (!is_blocking_fifo_open(&target, flags) || fstat(fd, &fd_status) || !S_ISFIFO(fd_status.st_mode))
    return move_fd(call, fd, flags);
  if (fifo_open_count == MAX_FIFO_OPENS) return close(fd), -ENFILE;
  fifo_opens[fifo_open_count++] = (FifoOpen){{.listener = call->listener, .id = call->id}, fd, flags};
  return RESPONSE_SENT;
}

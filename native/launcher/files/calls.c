#include "calls.h"
#include "attributes.h"
#include "entries.h"
#include "failures.h"
#include "metadata.h"
#include "open.h"
#include "stores.h"
#include "writes.h"
#include <sys/inotify.h>

#define MAX_ATTEMPTS 16
#define CWD_FD ((uint64_t)AT_FDCWD)
#define NO_FOLLOW AT_SYMLINK_NOFOLLOW
#define MAX_DEFERRED_CALLS 256
#define RETRY_DELAY_MS 5

/* A call that waits for a lease to be broken, or for room in a socket's backlog. */
typedef struct {
  Notification call;
  unsigned long long args[6];
  CallHandler *attempt;
} DeferredCall;

static DeferredCall deferred_calls[MAX_DEFERRED_CALLS];
static int deferred_count;
static long next_attempt_ms;

/* mknod() cannot create a directory or a symlink. */
static long emulate_mknod(const Notification *call, int directory_fd, uint64_t address, mode_t mode, uint64_t device) {
  if (S_ISDIR(mode) || S_ISLNK(mode)) return S_ISDIR(mode) ? -EPERM : -EINVAL;
  return emulate_create(call, directory_fd, address, mode, device);
}

static long dispatch_open(const Notification *call, int directory_fd, uint64_t address, int flags, mode_t mode) {
  bool is_path_only = flags & O_PATH || (flags & O_DIRECTORY && !(flags & (O_ACCMODE | O_CREAT | O_TRUNC)));
  return is_path_only ? emulate_path_open(call, directory_fd, address, flags)
                      : emulate_open(call, directory_fd, address, flags, mode);
}

static long dispatch_call(const Notification *call) {
  const unsigned long long *args = call->args;
  int fd = (int)args[0];
  switch (call->nr) {
#ifdef SYS_open
  case SYS_open: return dispatch_open(call, AT_FDCWD, args[0], (int)args[1], args[2]);
  case SYS_creat: return emulate_open(call, AT_FDCWD, args[0], O_WRONLY | O_CREAT | O_TRUNC, args[1]);
  case SYS_mkdir: return emulate_create(call, AT_FDCWD, args[0], S_IFDIR | (args[1] & 07777), 0);
  case SYS_mknod: return emulate_mknod(call, AT_FDCWD, args[0], (uint16_t)args[1], args[2]);
  case SYS_symlink: return emulate_create(call, AT_FDCWD, args[1], S_IFLNK, args[0]);
  case SYS_unlink: return emulate_remove(call, AT_FDCWD, args[0], 0);
  case SYS_rmdir: return emulate_remove(call, AT_FDCWD, args[0], AT_REMOVEDIR);
  case SYS_rename: return emulate_rename(call, (uint64_t[]){CWD_FD, args[0], CWD_FD, args[1]}, 0);
  case SYS_link: return emulate_link(call, (uint64_t[]){CWD_FD, args[0], CWD_FD, args[1]}, 0);
  case SYS_chmod: return emulate_attribute_change(call, SET_MODE, AT_FDCWD, args[0], 0, args + 1);
  case SYS_chown: return emulate_attribute_change(call, SET_OWNER, AT_FDCWD, args[0], 0, args + 1);
  case SYS_lchown: return emulate_attribute_change(call, SET_OWNER, AT_FDCWD, args[0], NO_FOLLOW, args + 1);
  case SYS_stat: return emulate_metadata_call(call, GET_STAT, AT_FDCWD, args[0], 0, args + 1);
  case SYS_lstat: return emulate_metadata_call(call, GET_STAT, AT_FDCWD, args[0], NO_FOLLOW, args + 1);
  case SYS_access: return emulate_metadata_call(call, GET_ACCESS, AT_FDCWD, args[0], 0, args + 1);
  case SYS_readlink: return emulate_metadata_call(call, READ_LINK, AT_FDCWD, args[0], NO_FOLLOW, args + 1);
#endif
  case SYS_openat: return dispatch_open(call, fd, args[1], (int)args[2], args[3]);
  case SYS_mkdirat: return emulate_create(call, fd, args[1], S_IFDIR | (args[2] & 07777), 0);
  case SYS_mknodat: return emulate_mknod(call, fd, args[1], (uint16_t)args[2], args[3]);
  case SYS_symlinkat: return emulate_create(call, (int)args[1], args[2], S_IFLNK, args[0]);
  case SYS_unlinkat: return emulate_remove(call, fd, args[1], (int)args[2]);
  case SYS_renameat: return emulate_rename(call, (uint64_t[]){args[0], args[1], args[2], args[3]}, 0);
  case SYS_renameat2: return emulate_rename(call, (uint64_t[]){args[0], args[1], args[2], args[3]}, args[4]);
  case SYS_linkat: return emulate_link(call, (uint64_t[]){args[0], args[1], args[2], args[3]}, (int)args[4]);

  case SYS_fchmod: return emulate_attribute_change(call, SET_MODE, fd, 0, AT_DESCRIPTOR, args + 1);
  case SYS_fchmodat: return emulate_attribute_change(call, SET_MODE, fd, args[1], 0, args + 2);
  case SYS_fchown: return emulate_attribute_change(call, SET_OWNER, fd, 0, AT_DESCRIPTOR, args + 1);
  case SYS_fchownat:
    if (args[4] & AT_DESCRIPTOR) return -EINVAL;
    return emulate_attribute_change(call, SET_OWNER, fd, args[1], (int)args[4], args + 2);
  case SYS_utimensat:
    if (args[3] & AT_DESCRIPTOR) return -EINVAL;
    return emulate_attribute_change(call, SET_TIMES, fd, args[1],
                                    (int)args[3] | (args[1] || fd == AT_FDCWD ? 0 : AT_DESCRIPTOR), args + 2);
  case SYS_truncate: return emulate_attribute_change(call, SET_SIZE, AT_FDCWD, args[0], 0, args + 1);
  case SYS_setxattr: return emulate_attribute_change(call, SET_XATTR, AT_FDCWD, args[0], 0, args + 1);
  case SYS_lsetxattr: return emulate_attribute_change(call, SET_XATTR, AT_FDCWD, args[0], NO_FOLLOW, args + 1);
  case SYS_fsetxattr: return emulate_attribute_change(call, SET_XATTR, fd, 0, AT_DESCRIPTOR, args + 1);
  case SYS_removexattr: return emulate_attribute_change(call, REMOVE_XATTR, AT_FDCWD, args[0], 0, args + 1);
  case SYS_lremovexattr: return emulate_attribute_change(call, REMOVE_XATTR, AT_FDCWD, args[0], NO_FOLLOW, args + 1);
  case SYS_fremovexattr: return emulate_attribute_change(call, REMOVE_XATTR, fd, 0, AT_DESCRIPTOR, args + 1);

  case SYS_newfstatat: return emulate_metadata_call(call, GET_STAT, fd, args[1], (int)args[3], args + 2);
  case SYS_statx: return emulate_metadata_call(call, GET_STATX, fd, args[1], (int)args[2], args + 3);
  case SYS_faccessat: return emulate_metadata_call(call, GET_ACCESS, fd, args[1], 0, args + 2);
  case SYS_faccessat2: return emulate_metadata_call(call, GET_ACCESS, fd, args[1], (int)args[3], args + 2);
  case SYS_getxattr: return emulate_metadata_call(call, GET_XATTR, AT_FDCWD, args[0], 0, args + 1);
  case SYS_lgetxattr: return emulate_metadata_call(call, GET_XATTR, AT_FDCWD, args[0], NO_FOLLOW, args + 1);
  case SYS_listxattr: return emulate_metadata_call(call, LIST_XATTRS, AT_FDCWD, args[0], 0, args + 1);
  case SYS_llistxattr: return emulate_metadata_call(call, LIST_XATTRS, AT_FDCWD, args[0], NO_FOLLOW, args + 1);
  case SYS_chdir: return emulate_metadata_call(call, CHANGE_DIRECTORY, AT_FDCWD, args[0], 0, NULL);
  case SYS_execve: return emulate_metadata_call(call, EXECUTE, AT_FDCWD, args[0], 0, NULL);
  case SYS_execveat: return emulate_metadata_call(call, EXECUTE, fd, args[1], (int)args[4], NULL);
  case SYS_fstat: return fd < 0 ? -EBADF : emulate_metadata_call(call, GET_STAT, fd, 0, AT_EMPTY_PATH, args + 1);
  case SYS_readlinkat: return emulate_metadata_call(call, READ_LINK, fd, args[1], NO_FOLLOW, args + 2);
  case SYS_inotify_add_watch:
    return emulate_metadata_call(call, ADD_WATCH, AT_FDCWD, args[1], args[2] & IN_DONT_FOLLOW ? NO_FOLLOW : 0,
                                 args + 2);
  case SYS_statfs: return emulate_metadata_call(call, GET_STATFS, AT_FDCWD, args[0], 0, args + 1);
  case SYS_getcwd: return emulate_getcwd(call, args[0], args[1]);
  case SYS_getdents64: return emulate_getdents(call, fd, args[1], args[2]);

  /* Its arguments are all in registers, so the job cannot change them after the check. */
  case SYS_fallocate:
    return args[1] & FALLOC_FL_PUNCH_HOLE || has_disk_space((long)args[3]) ? CONTINUE_SYSCALL : -ENOSPC;
  default: return refuse_call(call);
  }
}

void configure_file_calls(Message *message, int lock_fd) {
  configure_resolver(report_symlink, import_target);
  bool should_explain = read_long(message), shares_processes = read_long(message);
  configure_access(lock_fd, should_explain, shares_processes);
  long limit_bytes = read_long(message);
  set_disk_limit(limit_bytes, read_long(message));
  configure_zones(message);
  if (shares_processes) add_terminal_root(0);
}

static long attempt_call(const Notification *call) {
  long result = RETRY_SYSCALL;
  for (int attempt = 0; result == RETRY_SYSCALL && attempt < MAX_ATTEMPTS; attempt++) result = dispatch_call(call);
  release_lock();
  return result == RETRY_SYSCALL ? -EAGAIN : result;
}

static void retry_deferred_calls(void) {
  for (int index = deferred_count; index-- > 0;) {
    Notification call = deferred_calls[index].call;
    call.args = deferred_calls[index].args;
    long result = is_notification_valid(&call) ? deferred_calls[index].attempt(&call) : -ESRCH;
    if (result == DEFER_SYSCALL) continue;
    send_result(&call, result);
    deferred_calls[index] = deferred_calls[--deferred_count];
  }
  next_attempt_ms = get_monotonic_ms() + RETRY_DELAY_MS;
}

int poll_file_calls(void) {
  if (deferred_count > 0 && get_monotonic_ms() >= next_attempt_ms) retry_deferred_calls();
  int fifo_delay_ms = poll_fifo_opens(), sweep_delay_ms = poll_tracked_files();
  if (fifo_delay_ms >= 0) return fifo_delay_ms;
  return deferred_count > 0 ? RETRY_DELAY_MS : sweep_delay_ms;
}

long run_deferrable_call(const Notification *call, CallHandler *attempt) {
  long result = attempt(call);
  if (result != DEFER_SYSCALL) return result;
  if (deferred_count == MAX_DEFERRED_CALLS) return -EAGAIN;
  DeferredCall *deferred_call = &deferred_calls[deferred_count++];
  deferred_call->call = *call;
  deferred_call->attempt = attempt;
  memcpy(deferred_call->args, call->args, sizeof deferred_call->args);
  return RESPONSE_SENT;
}

long emulate_file_call(const Notification *call) { return run_deferrable_call(call, attempt_call); }

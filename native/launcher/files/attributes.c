#include "attributes.h"
#include "caller.h"
#include "history.h"
#include "terminals.h"
#include <sys/xattr.h>

static long set_xattr(const Notification *call, AttributeChange change, const char *path,
                      const unsigned long long *values) {
  static char name[PATH_MAX], value[XATTR_SIZE_MAX];
  long result = read_job_path(call, values[0], name);
  if (result < 0) return result == -ENAMETOOLONG ? -ERANGE : result;
  if (change == REMOVE_XATTR) return removexattr(path, name) ? -errno : 0;
  size_t size = values[2];
  if (size > sizeof value) return -E2BIG;
  if (size > 0 && (result = read_job_memory(call, values[1], value, size)) < 0) return result;
  return setxattr(path, name, value, size, (int)values[3]) ? -errno : 0;
}

/* truncate() would wait for a lease, and would apply the broker's RLIMIT_FSIZE instead of the caller's. */
static long set_size(const Notification *call, const char *path, off_t size) {
  struct stat status;
  struct rlimit limit;
  if (stat(path, &status) || prlimit(call->pid, RLIMIT_FSIZE, NULL, &limit)) return -errno;
  if (!S_ISREG(status.st_mode)) return S_ISDIR(status.st_mode) ? -EISDIR : -EINVAL;
  int fd = open(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC);
  if (fd < 0) return errno == EWOULDBLOCK ? DEFER_SYSCALL : -errno;
  long result = -EFBIG;
  if (size <= status.st_size || (rlim_t)size <= limit.rlim_cur) result = ftruncate(fd, size) ? -errno : 0;
  close(fd);
  return result;
}

/*
 * No job has CAP_CHOWN, and a user namespace fails an unmapped id with EINVAL. This returns the host's result instead:
 * EPERM for an ordinary user, and success for root. An id that the job cannot set stays unchanged, and is reported.
 */
static long set_owner(int fd, uid_t uid, gid_t gid) {
  if (fchownat(fd, "", uid, gid, AT_EMPTY_PATH) == 0) return 0;
  struct stat status;
  if ((errno != EINVAL && errno != EPERM) || fstat(fd, &status)) return -errno;
  /* stat() reports every unmapped id as the overflow id, which `cp -p` passes back. */
  bool keeps_uid = uid == (uid_t)-1 || uid == status.st_uid, keeps_gid = gid == (gid_t)-1 || gid == status.st_gid;
  if (status.st_uid != geteuid() || (geteuid() != 0 && !(keeps_uid && keeps_gid))) return -EPERM;
  if (fchownat(fd, "", -1, gid == getegid() ? gid : (gid_t)-1, AT_EMPTY_PATH)) return -errno;
  static bool has_reported;
  if (!has_reported && !(keeps_uid && keeps_gid)) {
    has_reported = true;
    report_operation("ownerUnchanged", 0, "", "");
  }
  return 0;
}

static long apply_change(const Notification *call, AttributeChange change, int fd, const unsigned long long *values,
                         const struct timespec *times) {
  FdPath path = get_fd_path(fd);
  switch (change) {
  /* fchmod() refuses an O_PATH descriptor. */
  case SET_MODE: return fchmod(fd, values[0]) && (errno != EBADF || chmod(path.text, values[0])) ? -errno : 0;
  case SET_OWNER: return set_owner(fd, values[0], values[1]);
  case SET_SIZE: return set_size(call, path.text, (off_t)values[0]);
  case SET_TIMES: return utimensat(AT_FDCWD, path.text, values[0] ? times : NULL, 0) ? -errno : 0;
  default: return set_xattr(call, change, path.text, values);
  }
}

static long resolve_descriptor(const Notification *call, int fd, Target *target) {
  if (fd < 0) return -EBADF;
  acquire_shared_lock();
  long result = resolve_path(call, fd, "", LAST_FOLLOW, target);
  long long offset;
  unsigned flags;
  /* The target's descriptor has O_PATH also when pidfd_getfd() failed, so check the flags of the job's descriptor. */
  bool is_path_only = result == 0 && fcntl(target->directory_fd, F_GETFL) & O_PATH &&
                      read_caller_fd(call, fd, &offset, &flags) && flags & O_PATH;
  return is_path_only ? -EBADF : result;
}

long emulate_attribute_change(const Notification *call, AttributeChange change, int directory_fd, uint64_t address,
                              int flags, const unsigned long long *values) {
  struct timespec times[2] = {0};
  long result = change == SET_TIMES && values[0] ? read_job_memory(call, values[0], times, sizeof times) : 0;
  if (result < 0 || (times[0].tv_nsec == UTIME_OMIT && times[1].tv_nsec == UTIME_OMIT)) return result;
  if (flags & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) && flags != AT_DESCRIPTOR) return -EINVAL;
  if (change == SET_SIZE && (off_t)values[0] < 0) return -EINVAL;
  SCOPED_TARGET(target);
  LastComponent last_mode = flags & AT_SYMLINK_NOFOLLOW ? LAST_NO_FOLLOW : LAST_FOLLOW;
  result = flags & AT_DESCRIPTOR
               ? resolve_descriptor(call, directory_fd, &target)
               : resolve_argument(call, directory_fd, address, last_mode, flags & AT_EMPTY_PATH, &target);
  if (result < 0) return result;
  int terminal_fd = find_terminal(&target);
  if (terminal_fd >= 0) return apply_change(call, change, terminal_fd, values, times);

  Classification classification;
  Response response;
  bool is_metadata = change == SET_MODE || change == SET_OWNER || change == SET_TIMES;
  Query query = {.operation = "modify",
                 .argument = is_metadata ? "metadata" : NULL,
                 .flags = O_WRONLY,
                 .mode = change == SET_MODE ? values[0] : 0};
  result = check_access(call, query, ACCESS_WRITE, &target, &classification, &response);
  if (result == VERDICT_FILE) {
    result = apply_change(call, change, response.fd, values, times);
    close(response.fd);
    return result;
  }
  if (!target.exists && (result == VERDICT_ALLOW || !classification.is_accessible)) return -ENOENT;
  /* Landlock does not cover these calls. */
  if (result == VERDICT_ALLOW ? !classification.is_writable : !classification.is_accessible)
    result = change == SET_SIZE ? -EACCES : -EPERM;
  bool is_same_mode = change == SET_MODE && (values[0] & 07777) == (target.status.st_mode & 07777);
  /* git updates the times of an object that it would otherwise write, and a local clone links its packs. */
  bool is_object_touch = change == SET_TIMES && classification.inspection == INSPECT_ALL;
  if (result == VERDICT_ALLOW && !is_object_touch && !is_same_mode) result = detach_hard_link(&target, &classification);
  if (result == VERDICT_ALLOW)
    result = preserve_target(&target, &classification, change == SET_SIZE ? "write" : "metadata");
  if (result != VERDICT_ALLOW) return report_result("modify", 0, &target, result);

  long fd = *target.name ? open_verified_fd(&target, O_PATH) : target.directory_fd;
  if (fd < 0) return fd;
  result = apply_change(call, change, fd, values, times);
  if (*target.name) close(fd);
  /* No grant allows a change of owner. */
  if (change == SET_OWNER && result == -EPERM) return result;
  return report_result("modify", 0, &target, result);
}

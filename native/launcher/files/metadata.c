#include "metadata.h"
#include "../path.h"
#include "caller.h"
#include "continuation.h"
#include "failures.h"
#include "open.h"
#include "redirects.h"
#include "stores.h"
#include "restart.h"
#include <dirent.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <sys/xattr.h>

#define MAX_LISTING_BYTES (128 << 10)
/* With these flags, a call applies to the resolved entry even if a symlink has since replaced it. */
#define ENTRY_FLAGS (AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)

static long get_status(const Notification *call, const Target *target, int flags, uint64_t address) {
  if (flags & ~(ENTRY_FLAGS | AT_NO_AUTOMOUNT | AT_STATX_SYNC_TYPE)) return -EINVAL;
  return write_job_memory(call, address, &target->status, sizeof target->status);
}

static long get_extended_status(const Notification *call, const Target *target, int flags, unsigned mask,
                                uint64_t address) {
  struct statx status;
  if (syscall(SYS_statx, target->directory_fd, target->name, flags | ENTRY_FLAGS, mask, &status)) return -errno;
  return write_job_memory(call, address, &status, sizeof status);
}

static long read_link(const Notification *call, const Target *target, uint64_t address, int size) {
  char text[PATH_MAX];
  if (size <= 0 || !S_ISLNK(target->status.st_mode)) return -EINVAL;
  long length = read_symlink(call, target, text);
  if (length > size) length = size;
  long result = length < 0 ? length : write_job_memory(call, address, text, length);
  return result < 0 ? result : length;
}

/* `name` is NULL for listxattr(). `values` are the buffer's address and size. */
static long read_xattr(const Notification *call, const char *path, const char *name, const unsigned long long *values) {
  static char buffer[XATTR_SIZE_MAX];
  size_t size = values[1] < sizeof buffer ? values[1] : sizeof buffer;
  ssize_t length = name ? getxattr(path, name, buffer, size) : listxattr(path, buffer, size);
  long result = length < 0 ? -errno : size > 0 ? write_job_memory(call, values[0], buffer, length) : 0;
  return result < 0 ? result : length;
}

/* Where a container denies pidfd_getfd(), only the job can add a watch to its inotify instance. */
static long add_watch(const Notification *call, const char *path, uint32_t mask) {
  int inotify_fd = duplicate_caller_fd(call, (int)call->args[0]);
  if (inotify_fd < 0) return errno == EPERM || errno == ENOSYS ? CONTINUE_SYSCALL : -errno;
  long result = inotify_add_watch(inotify_fd, path, mask & ~IN_DONT_FOLLOW);
  if (result < 0) result = -errno;
  close(inotify_fd);
  return result;
}

static long get_file_system_status(const Notification *call, const char *path, uint64_t address) {
  struct statfs status;
  return statfs(path, &status) ? -errno : write_job_memory(call, address, &status, sizeof status);
}

/* For the calls that have no form with a directory descriptor. */
static long call_by_fd_path(const Notification *call, MetadataCall kind, const Target *target,
                            const unsigned long long *values) {
  char name[PATH_MAX];
  long result = kind == GET_XATTR ? read_job_path(call, values[0], name) : 0;
  if (result < 0) return result == -ENAMETOOLONG ? -ERANGE : result;
  long fd = open_verified_fd(target, O_PATH);
  if (fd < 0) return fd;
  FdPath path = get_fd_path((int)fd);
  if (kind == ADD_WATCH) result = add_watch(call, path.text, values[0]);
  else if (kind == GET_STATFS) result = get_file_system_status(call, path.text, values[0]);
  else if (kind == GET_XATTR) result = read_xattr(call, path.text, name, values + 1);
  else result = read_xattr(call, path.text, NULL, values);
  close((int)fd);
  return result;
}

static long execute_call(const Notification *call, MetadataCall kind, const Target *target, int flags,
                         const unsigned long long *values) {
  if (!target->exists) return -ENOENT;
  switch (kind) {
  case GET_STAT: return get_status(call, target, flags, values[0]);
  case GET_STATX: return get_extended_status(call, target, flags, values[0], values[1]);
  case GET_ACCESS:
    return syscall(SYS_faccessat2, target->directory_fd, target->name, values[0], flags | ENTRY_FLAGS) ? -errno : 0;
  case READ_LINK: return read_link(call, target, values[0], (int)values[1]);
  case CHANGE_DIRECTORY: return S_ISDIR(target->status.st_mode) ? CONTINUE_SYSCALL : -ENOTDIR;
  case EXECUTE: return CONTINUE_SYSCALL;
  default: return call_by_fd_path(call, kind, target, values);
  }
}

/* Makes `target` the file of `fd`, and takes ownership of `fd`. */
static void set_target_fd(Target *target, int fd) {
  close_target(target);
  target->directory_fd = fd;
  *target->name = 0;
  target->exists = fstat(fd, &target->status) == 0;
}

/* Returns a verdict or a negative errno. */
static long check_visibility(const Notification *call, const char *operation, const Target *target,
                             Response *response) {
  Classification classification;
  if (!is_explaining() && !has_virtual_name(target->path) && !strstr(target->path, "/objects/")) return VERDICT_ALLOW;
  long result = classify_path(target->path, ACCESS_READ, &classification);
  /* git does not fetch an object whose file exists. */
  if (result == 0 && !classification.is_triggered && classification.inspection == INSPECT_ALL)
    return inspect_content(call, (Query){.operation = "list"}, target, INSPECT_ALL, -1);
  if (result < 0 || !classification.is_triggered) return result;
  return request_verdict(call, (Query){.operation = operation, .path = target->path}, ACCESS_READ, response);
}

/* The target may be a shadow file, whose status is not that of the file that the host will have. */
static long check_unlinked_status(const Notification *call, const Target *target) {
  Response response;
  if (!S_ISREG(target->status.st_mode)) return VERDICT_ALLOW;
  return query_daemon(call, (Query){.operation = "statUnlinked", .path = ""}, target->directory_fd, &response);
}

/* For `explain`: predicts the errno that the kernel will return, if the sandbox causes it. */
static long predict_error(const Target *target) {
  int fd = open_target(target, O_RDONLY | O_NONBLOCK | O_NOCTTY, 0);
  return fd < 0 ? -errno : close(fd);
}

long emulate_metadata_call(const Notification *call, MetadataCall kind, int directory_fd, uint64_t address, int flags,
                           const unsigned long long *values) {
  char path[PATH_MAX];
  *path = 0;
  /* write_job_memory() validates the notification, and nothing else here has an effect on the job. */
  long result = !address && flags & AT_EMPTY_PATH ? 0 : read_unverified_path(call, address, path);
  /* The launcher enters the command's directory while it is still undumpable. */
  if (result < 0) return kind == CHANGE_DIRECTORY ? CONTINUE_SYSCALL : result;
  if (!*path && !(flags & AT_EMPTY_PATH) && kind != READ_LINK) return -ENOENT;

  SCOPED_TARGET(target);
  if (!*path) {
    /* No rule applies to a file that the broker opened. A job can race an O_PATH open, which the kernel makes. */
    set_target_fd(&target, open_caller_fd(call, directory_fd));
    if (!target.exists) return -EBADF;
    int open_flags = fcntl(target.directory_fd, F_GETFL);
    if (target.status.st_nlink == 0 && (open_flags & O_ACCMODE) == O_WRONLY &&
        (result = check_unlinked_status(call, &target)) < 0)
      return result;
    if (!(open_flags & O_PATH)) return kind == READ_LINK ? -ENOENT : execute_call(call, kind, &target, flags, values);
  }
  result = resolve_path(call, directory_fd, path, flags & AT_SYMLINK_NOFOLLOW ? LAST_NO_FOLLOW : LAST_FOLLOW, &target);
  /* ps and ls read the status of every /proc entry, including the broker's. */
  bool is_status = kind == GET_STAT || kind == GET_STATX;
  if (result == -EACCES && is_status && target.exists && !S_ISLNK(target.status.st_mode)) result = 0;

  Response response = {.fd = -1};
  if (result == 0) result = check_visibility(call, kind == EXECUTE ? "execute" : "stat", &target, &response);
  if (result == VERDICT_FILE) {
    set_target_fd(&target, response.fd);
    /* A stand-in or a shadow file is in memory, and its mode is the only permission that applies. */
    if (kind == GET_ACCESS) return values[0] & X_OK && !(target.status.st_mode & S_IXUSR) ? -EACCES : 0;
  }
  if (result == VERDICT_DONE) target.exists = !fstatat(target.directory_fd, target.name, &target.status, ENTRY_FLAGS);
  if (result >= 0) result = execute_call(call, kind, &target, flags, values);
  if (kind == READ_LINK && !*path && result == -EINVAL) return -ENOENT;
  /* Landlock leaves a directory visible and refuses to open it, which the broker does not intercept. */
  bool is_unlistable = result == 0 && S_ISDIR(target.status.st_mode) && *target.path == '/' && !is_in_root(target.path);
  if (kind == EXECUTE && result == CONTINUE_SYSCALL) {
    record_execution(path, &target);
  } else if (result == -ENOENT || result == -EACCES || is_unlistable) {
    const char *operation = kind == EXECUTE ? "execute" : "stat";
    record_lookup(operation, target.path);
    if (!streq(path, target.path)) record_lookup(operation, path);
  }
  if (is_explaining())
    report_result(kind == EXECUTE ? "read" : "stat", 0, &target,
                  result == CONTINUE_SYSCALL ? predict_error(&target) : result);
  return result == CONTINUE_SYSCALL ? continue_call(call, path, &target) : result;
}

long emulate_path_open(const Notification *call, int directory_fd, uint64_t address, int flags) {
  char path[PATH_MAX];
  if (read_job_path(call, address, path) < 0 || !*path) return CONTINUE_SYSCALL;
  SCOPED_TARGET(target);
  long result = resolve_path(call, directory_fd, path, flags & O_NOFOLLOW ? LAST_NO_FOLLOW : LAST_FOLLOW, &target);
  Response response = {.fd = -1};
  long verdict = result == 0 && flags & O_PATH ? check_visibility(call, "stat", &target, &response) : VERDICT_ALLOW;
  if (verdict < 0) return verdict;
  if (verdict == VERDICT_FILE) close(response.fd);
  if (!target.is_redirected || (result == 0 && streq(path, target.path))) return CONTINUE_SYSCALL;
  if (result < 0) return result;
  /* The kernel cannot inject an O_PATH descriptor. A thread that cannot be traced gets a readable one instead. */
  if (flags & O_PATH && (result = restart_call(call, call->nr == SYS_openat, target.path, NULL, 0)) != -EACCES)
    return result;
  long fd = flags & O_DIRECTORY ? open_target(&target, O_RDONLY | (flags & (O_DIRECTORY | O_NOFOLLOW | O_NONBLOCK)), 0)
                                : open_file(call, &target, O_RDONLY | O_NONBLOCK, 0);
  if (fd < 0) return flags & O_DIRECTORY ? -errno : fd;
  result = inject_fd(call, (int)fd, flags & O_CLOEXEC);
  close((int)fd);
  return result;
}

long emulate_getcwd(const Notification *call, uint64_t address, size_t size) {
  SCOPED_TARGET(directory);
  char path[PATH_MAX];
  if (resolve_path(call, AT_FDCWD, "", LAST_FOLLOW, &directory) < 0 || directory.status.st_nlink == 0)
    return CONTINUE_SYSCALL;
  memcpy(path, directory.path, strlen(directory.path) + 1);
  if (!convert_to_job_path(path) || streq(path, directory.path)) return CONTINUE_SYSCALL;
  size_t length = strlen(path) + 1;
  long result = length > size ? -ERANGE : write_job_memory(call, address, path, length);
  return result < 0 ? result : (long)length;
}

static bool is_listed(const Notification *call, const Target *directory, const struct dirent64 *entry) {
  const char *name = entry->d_name;
  bool is_virtual = has_virtual_name(name) || has_virtual_name(directory->path);
  if (streq(name, ".") || streq(name, "..") || (!is_virtual && (entry->d_type == DT_DIR || !is_inspected_name(name))))
    return true;

  Target target;
  target.directory_fd = directory->directory_fd;
  *target.path = *target.name = 0;
  Classification classification;
  if (!append_path(target.path, sizeof target.path, "%s/%s", directory->path, name) ||
      classify_path(target.path, ACCESS_READ, &classification) < 0)
    return !is_virtual;
  Query query = {.operation = "list", .path = target.path};
  Response response;
  if (is_virtual && classification.is_triggered) return request_verdict(call, query, ACCESS_READ, &response) != -ENOENT;
  if (classification.inspection == INSPECT_NONE || !is_inspected_name(name)) return true;
  if (!append_path(target.name, sizeof target.name, "%s", name)) return true;
  target.exists = fstatat(target.directory_fd, name, &target.status, AT_SYMLINK_NOFOLLOW) == 0;
  return inspect_content(call, query, &target, classification.inspection, -1) != -ENOENT;
}

/* Writes a dirent64 for each quarantined file that is absent on the host. Returns their length, or a negative errno. */
static long list_quarantined_files(const Notification *call, const Target *directory, char *listing, size_t size) {
  Response response;
  long result = query_daemon(call, (Query){.operation = "listVirtual", .path = directory->path}, -1, &response);
  size_t length = 0;
  while (result >= 0 && has_next_field(&response.fields)) {
    const char *name = read_string(&response.fields);
    size_t entry_size = (offsetof(struct dirent64, d_name) + strlen(name) + 8) & ~(size_t)7;
    if (length + entry_size + sizeof(struct dirent64) > size) return -EOVERFLOW;
    struct dirent64 *entry = memset(listing + length, 0, entry_size);
    entry->d_ino = 1;
    entry->d_reclen = entry_size;
    entry->d_type = DT_REG;
    memcpy(listing + length + offsetof(struct dirent64, d_name), name, strlen(name) + 1);
    length += entry_size;
  }
  return result < 0 ? result : (long)length;
}

static long read_entries(int fd, char *listing, size_t size) {
  long length = syscall(SYS_getdents64, fd, listing, size);
  return length < 0 ? -errno : length;
}

/* Reads from `fd` until an entry passes the filter, or to its end. Returns the length, or a negative errno. */
static long read_listing(const Notification *call, const Target *directory, int fd, char *listing, size_t size) {
  bool is_start = has_quarantined_files(directory->path) && lseek(fd, 0, SEEK_CUR) == 0;
  long length = is_start ? list_quarantined_files(call, directory, listing, size) : 0;
  if (length < 0) return length;
  do {
    long end_offset = read_entries(fd, listing + length, size - length);
    if (end_offset <= 0) return end_offset < 0 ? end_offset : length;
    end_offset += length;
    for (long offset = length, entry_size; offset < end_offset; offset += entry_size) {
      const struct dirent64 *entry = (void *)(listing + offset);
      entry_size = entry->d_reclen;
      if (!is_listed(call, directory, entry)) continue;
      memmove(listing + length, entry, entry_size);
      length += entry_size;
    }
  } while (length == 0);
  return length;
}

/* If pidfd_getfd() is denied, reopens the directory at the same offset and replaces the job's descriptor. */
static int reopen_directory(const Notification *call, const Target *directory, int caller_fd) {
  long long offset;
  unsigned flags;
  errno = EBADF;
  if (!read_caller_fd(call, caller_fd, &offset, &flags) || flags & O_PATH) return -1;
  int fd = open_target(directory, O_RDONLY | O_DIRECTORY, 0);
  struct seccomp_notif_addfd replacement = {.id = call->id,
                                            .flags = SECCOMP_ADDFD_FLAG_SETFD,
                                            .srcfd = fd,
                                            .newfd = caller_fd,
                                            .newfd_flags = flags & O_CLOEXEC};
  if (fd < 0 ||
      (lseek(fd, offset, SEEK_SET) >= 0 && ioctl(call->listener, SECCOMP_IOCTL_NOTIF_ADDFD, &replacement) >= 0))
    return fd;
  close(fd);
  return -1;
}

long emulate_getdents(const Notification *call, int caller_fd, uint64_t address, unsigned size) {
  static _Alignas(struct dirent64) char listing[MAX_LISTING_BYTES];
  SCOPED_TARGET(directory);
  Classification classification = {0};
  long result = caller_fd < 0 ? -EBADF : resolve_path(call, caller_fd, "", LAST_FOLLOW, &directory);
  if (result == 0) result = classify_path(directory.path, ACCESS_READ, &classification);
  if (result < 0) return result;

  /* The job may have replaced `caller_fd`, so only the resolved directory is read. */
  bool is_duplicate = !(fcntl(directory.directory_fd, F_GETFL) & O_PATH);
  int fd = is_duplicate ? directory.directory_fd : reopen_directory(call, &directory, caller_fd);
  if (fd < 0) return -errno;
  if (classification.is_stored && lseek(fd, 0, SEEK_CUR) == 0) import_children(&directory, false);
  if (size > sizeof listing) size = sizeof listing;
  long length =
      classification.is_guarded ? read_listing(call, &directory, fd, listing, size) : read_entries(fd, listing, size);
  if (!is_duplicate) close(fd);
  result = length > 0 ? write_job_memory(call, address, listing, length) : 0;
  return result < 0 ? result : length;
}

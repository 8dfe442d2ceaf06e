#include "access.h"
#include "failures.h"
#include "writes.h"
#include <sys/file.h>

static int workspace_lock_fd, lock_mode = LOCK_UN;
static bool explains_reads, has_host_processes;

void configure_access(int lock_fd, bool should_explain, bool shares_processes) {
  workspace_lock_fd = lock_fd;
  explains_reads = should_explain;
  has_host_processes = shares_processes;
}

bool is_explaining(void) { return explains_reads; }

bool shares_host_terminals(void) { return has_host_processes; }

static void set_lock(int mode) {
  if (mode != lock_mode && flock(workspace_lock_fd, mode)) exit_with_errno("flock");
  lock_mode = mode;
}

void acquire_shared_lock(void) {
  if (lock_mode == LOCK_UN) set_lock(LOCK_SH);
}

long acquire_exclusive_lock(void) {
  if (lock_mode == LOCK_EX) return 0;
  set_lock(LOCK_EX);
  return RETRY_SYSCALL;
}

void release_lock(void) { set_lock(LOCK_UN); }

long resolve_argument(const Notification *call, int directory_fd, uint64_t address, LastComponent last_mode,
                      bool allows_empty, Target *target) {
  char path[PATH_MAX];
  target->is_parent_missing = false;
  *target->path = 0;
  long result = read_job_path(call, address, path);
  if (result < 0) return result;
  if (!*path && !allows_empty) return -ENOENT;
  acquire_shared_lock();
  return resolve_path(call, directory_fd, path, last_mode, target);
}

long open_verified_fd(const Target *target, int flags) {
  int fd = open_target(target, flags | O_NOFOLLOW, 0);
  if (fd < 0) {
    bool was_replaced = errno == ELOOP ? !S_ISLNK(target->status.st_mode) : errno == ENOENT && flags & O_PATH;
    return was_replaced ? RETRY_SYSCALL : -errno;
  }
  struct stat fd_status;
  /* A file system may reuse an inode number immediately. */
  if (fstat(fd, &fd_status) == 0 && fd_status.st_ino == target->status.st_ino &&
      (fd_status.st_mode & S_IFMT) == (target->status.st_mode & S_IFMT))
    return fd;
  close(fd);
  return RETRY_SYSCALL;
}

/* A memfd, a pipe or a socket has no directory entry, so it cannot be a host file. */
static bool is_anonymous(const Target *target) {
  if (*target->name) return false;
  if (*target->path != '/') return S_ISFIFO(target->status.st_mode) || S_ISSOCK(target->status.st_mode);
  return strncmp(target->path, "/memfd:", strlen("/memfd:")) == 0 && target->status.st_nlink == 0;
}

/* Landlock scopes signals, so kill() succeeds only for the sandbox's processes. /proc/PID/net describes the host. */
static bool is_in_sandbox_proc_directory(const char *path) {
  pid_t pid = is_within(path, "/proc") && path[5] ? (pid_t)strtol(path + strlen("/proc/"), NULL, 10) : 0;
  return pid > 0 && kill(pid, 0) == 0 && !strstr(path, "/net");
}

long classify_target(const Target *target, Access access, Classification *classification) {
  if (is_anonymous(target)) {
    *classification = (Classification){.is_accessible = true, .is_writable = true};
    return 0;
  }
  long result = classify_path(target->path, access, classification);
  if (result < 0 || classification->is_accessible) return result;
  if (has_host_processes && access == ACCESS_READ && is_in_sandbox_proc_directory(target->path)) return 0;
  /* A Landlock rule follows a granted directory that the host renames, but the file rules do not. */
  return target->exists || access == ACCESS_WRITE ? -EACCES : -ENOENT;
}

long inspect_content(const Notification *call, Query query, const Target *target, Inspection inspection, int open_fd) {
  if (!target->exists || !S_ISREG(target->status.st_mode) || !is_inspected_size(inspection, target->status.st_size))
    return VERDICT_ALLOW;
  long fd = open_fd >= 0 ? open_fd : open_verified_fd(target, O_RDONLY | O_NONBLOCK | O_NOCTTY);
  /* A job must chmod() an unreadable file before reading it, and the daemon checks that call by path. */
  if (fd < 0 && fd != -EACCES) return fd == -EWOULDBLOCK ? DEFER_SYSCALL : fd == -ENOENT ? RETRY_SYSCALL : fd;
  long verdict = VERDICT_ALLOW;
  if (fd < 0 || inspection == INSPECT_ALL || has_content_marker((int)fd)) {
    sweep_tracked_files();
    Response response;
    verdict = query_daemon(call, (Query){"inspect", target->path, query.operation, inspection, 0}, (int)fd, &response);
  }
  if (fd >= 0 && open_fd < 0) close((int)fd);
  return verdict;
}

long request_verdict(const Notification *call, Query query, Access access, Response *response) {
  if (access == ACCESS_WRITE && acquire_exclusive_lock()) return RETRY_SYSCALL;
  /* Reports the credential files that the job wrote before the daemon decides. */
  sweep_tracked_files();
  return query_daemon(call, query, -1, response);
}

long check_name(const Notification *call, Query query, Access access, const Target *target,
                Classification *classification, Response *response) {
  query.path = target->path;
  long verdict = classify_target(target, access, classification);
  if (verdict == 0 && classification->is_triggered) {
    /* The daemon creates a guarded file with its own credentials, so check the job's permission here. */
    bool is_creating = !target->exists && query.flags & O_CREAT && streq(query.operation, "write");
    if (is_creating && faccessat(target->directory_fd, ".", W_OK, 0) && errno != EROFS) return -errno;
    verdict = request_verdict(call, query, access, response);
  }
  return verdict;
}

long check_access(const Notification *call, Query query, Access access, const Target *target,
                  Classification *classification, Response *response) {
  long verdict = check_name(call, query, access, target, classification, response);
  return verdict == VERDICT_ALLOW ? inspect_content(call, query, target, classification->inspection, -1) : verdict;
}

/* Reports a change that succeeded. Its flag is set for a directory. */
static void report_home_change(const char *operation, const Target *target) {
  struct stat status = target->status;
  fstatat(target->directory_fd, target->name, &status, AT_SYMLINK_NOFOLLOW);
  report_operation("homeChange", S_ISDIR(status.st_mode), operation, target->path);
}

long report_result(const char *operation, long flags, const Target *target, long result) {
  bool is_read = streq(operation, "read") || streq(operation, "stat");
  bool is_refused = result == -EROFS || result == -EACCES || result == -EPERM || result == -EBUSY || result == -EXDEV ||
                    (result == -ENOENT && (is_read || target->is_parent_missing));
  if (!is_read && result >= 0 && is_in_scratch_home(target->path)) report_home_change(operation, target);
  if (is_refused && is_read) record_lookup("read", target->path);
  bool is_reported = explains_reads ? is_refused || (!is_read && result != RETRY_SYSCALL && result != DEFER_SYSCALL)
                                    : is_refused && !is_read;
  if (!is_reported || *target->path != '/') return result;
  const char *state = target->is_parent_missing         ? "parentMissing"
                      : !target->exists                 ? "absent"
                      : S_ISDIR(target->status.st_mode) ? "directory"
                                                        : "file";
  report_operation(operation, flags, state, target->path);
  return result;
}

void report_symlink(const Notification *call, const char *path) {
  Classification classification;
  Response response;
  if (classify_path(path, ACCESS_READ | ACCESS_WRITE, &classification) == 0 && classification.is_triggered &&
      query_daemon(call, (Query){.operation = "follow", .path = path}, -1, &response) == VERDICT_DONE)
    clear_zone_cache();
}

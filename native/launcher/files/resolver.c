#include "resolver.h"
#include "../descriptors.h"
#include "../path.h"
#include "caller.h"
#include "redirects.h"
#include <linux/magic.h>
#include <linux/openat2.h>
#include <sys/vfs.h>

#define MAX_SYMLINKS 40
#define MAX_IMPORTED_COMPONENTS 256
#define PROC_ROOT_INODE 1
#define DELETED_SUFFIX " (deleted)"
#define FD_DIRECTORY "/proc/self/fd/"
/* openat() ignores unknown flags, but openat2() rejects them. */
#define KNOWN_OPEN_FLAGS                                                                                               \
  (O_ACCMODE | O_CREAT | O_EXCL | O_NOCTTY | O_TRUNC | O_APPEND | O_NONBLOCK | O_SYNC | O_ASYNC | O_DIRECT |           \
   O_NOFOLLOW | O_NOATIME | O_PATH | O_TMPFILE)

static int fd_directory_fd = -1;
static SymlinkListener *on_symlink;
static TargetListener *on_target;

void configure_resolver(SymlinkListener *symlink_listener, TargetListener *target_listener) {
  fd_directory_fd = -1;
  on_symlink = symlink_listener;
  on_target = target_listener;
}

FdPath get_fd_path(int fd) {
  FdPath path;
  snprintf(path.text, sizeof path.text, FD_DIRECTORY "%d", fd);
  return path;
}

/* Returns a cached descriptor for /proc/self/fd. A lookup relative to it is faster than an absolute one. */
static int get_fd_directory(void) {
  if (fd_directory_fd < 0) fd_directory_fd = open(FD_DIRECTORY, O_PATH | O_CLOEXEC);
  return fd_directory_fd;
}

int reopen_fd(int fd, int flags, mode_t mode) {
  return openat(get_fd_directory(), get_fd_path(fd).text + strlen(FD_DIRECTORY), (flags & ~O_NOFOLLOW) | O_CLOEXEC,
                mode);
}

bool is_within(const char *path, const char *directory) {
  size_t length = strlen(directory);
  return strncmp(path, directory, length) == 0 && (length == 1 || !path[length] || path[length] == '/');
}

void close_target(Target *target) {
  if (target->directory_fd >= 0) close(target->directory_fd);
  target->directory_fd = -1;
}

bool has_invalid_trailing_slash(const Target *target) {
  return target->has_trailing_slash && target->exists && !S_ISDIR(target->status.st_mode);
}

const char *get_entry_name(Target *target) {
  size_t length = strlen(target->name);
  if (target->has_trailing_slash && length > 0 && target->name[length - 1] != '/')
    memcpy(target->name + length, "/", 2);
  return target->name;
}

int open_target(const Target *target, int flags, mode_t mode) {
  if (!*target->name) return reopen_fd(target->directory_fd, flags, mode);
  bool is_creating = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;
  return open_resolved_fd(target->directory_fd, target->name, flags & KNOWN_OPEN_FLAGS, is_creating ? mode & 07777 : 0,
                          RESOLVE_NO_SYMLINKS);
}

/* Appends `length` bytes of `components` to an absolute path that has no symlink, applying "." and "..". */
static bool append_components(char *path, const char *components, size_t length) {
  size_t path_length = streq(path, "/") ? 0 : strlen(path);
  for (const char *name = components, *end = components + length; name < end;) {
    const char *slash = memchr(name, '/', end - name);
    size_t name_length = (slash ? slash : end) - name;
    if (name_length == 2 && name[0] == '.' && name[1] == '.') {
      while (path_length > 0 && path[--path_length] != '/') continue;
    } else if (name_length > 1 || (name_length == 1 && name[0] != '.')) {
      if (path_length + name_length + 2 > PATH_MAX) return false;
      path[path_length++] = '/';
      memcpy(path + path_length, name, name_length);
      path_length += name_length;
    }
    name += name_length + 1;
  }
  if (path_length == 0) path[path_length++] = '/';
  path[path_length] = 0;
  return true;
}

/* Stores `fd`, the result of an open, as the target's directory, and reads its current path from the kernel. */
static long adopt_fd(Target *target, int fd) {
  if (fd < 0) return -errno;
  close_target(target);
  target->directory_fd = fd;
  ssize_t length = readlinkat(get_fd_directory(), get_fd_path(fd).text + strlen(FD_DIRECTORY), target->path, PATH_MAX);
  if (length < 0 || length == PATH_MAX) return length < 0 ? -errno : -ENAMETOOLONG;
  target->path[length] = 0;
  /* An unlinked file keeps the rules of its last name. A linked file's name may itself end in DELETED_SUFFIX. */
  size_t suffix_offset = (size_t)length > strlen(DELETED_SUFFIX) ? length - strlen(DELETED_SUFFIX) : 0;
  if (!streq(target->path + suffix_offset, DELETED_SUFFIX)) return 0;
  struct stat fd_status, path_status;
  if (fstat(fd, &fd_status)) return -errno;
  bool is_linked = S_ISDIR(fd_status.st_mode)
                       ? fd_status.st_nlink > 0
                       : lstat(target->path, &path_status) == 0 && path_status.st_dev == fd_status.st_dev &&
                             path_status.st_ino == fd_status.st_ino;
  if (!is_linked) target->path[suffix_offset] = 0;
  return 0;
}

static long open_caller_directory(const Notification *call, int directory_fd, Target *target) {
  long result = adopt_fd(target, open_caller_fd(call, directory_fd));
  return result == -ENOENT ? -EBADF : result;
}

/* The kernel lets a process open all of its own /proc directory, including `mem` and `fd`, even when undumpable. */
static bool is_in_own_proc_directory(const char *path) {
  char own_directory[32] = "";
  return is_within(path, "/proc") && append_path(own_directory, sizeof own_directory, "/proc/%d", getpid()) &&
         is_within(path, own_directory);
}

/* A procfs mounted elsewhere, as in a chroot, exposes the broker's `mem` under a pid that the broker may not know. */
static bool is_in_foreign_procfs(const Target *target) {
  struct statfs file_system;
  bool is_empty_file = target->exists && S_ISREG(target->status.st_mode) && target->status.st_size == 0;
  return is_empty_file && !is_within(target->path, "/proc") &&
         (fstatfs(target->directory_fd, &file_system) || file_system.f_type == PROC_SUPER_MAGIC);
}

long read_symlink(const Notification *call, const Target *target, char *text) {
  struct statfs file_system;
  bool is_self = streq(target->name, "self");
  if ((is_self || streq(target->name, "thread-self")) && fstatfs(target->directory_fd, &file_system) == 0 &&
      file_system.f_type == PROC_SUPER_MAGIC) {
    Caller caller;
    if (!read_caller(call, &caller)) return -ESRCH;
    return is_self ? snprintf(text, PATH_MAX, "%d", caller.process_id)
                   : snprintf(text, PATH_MAX, "%d/task/%d", caller.process_id, call->pid);
  }
  ssize_t length = readlinkat(target->directory_fd, target->name, text, PATH_MAX - 1);
  if (length < 0) return -errno;
  text[length] = 0;
  /* The kernel gives a host path for a link such as /proc/PID/cwd. */
  return is_within(target->path, "/proc") && convert_to_job_path(text) ? (long)strlen(text) : length;
}

/*
 * Follows the symlink `target->name`. For a magic link, sets `target` to its file and leaves `text` empty. For any
 * other link, stores in `text` the path to resolve instead of the name.
 */
static long follow_symlink(const Notification *call, Target *target, char *text) {
  struct statfs file_system;
  struct stat directory_status;
  *text = 0;
  if (fstatfs(target->directory_fd, &file_system) || fstat(target->directory_fd, &directory_status)) return -errno;
  if (file_system.f_type == PROC_SUPER_MAGIC && !call) return -ELOOP;
  if (file_system.f_type == PROC_SUPER_MAGIC && directory_status.st_ino != PROC_ROOT_INODE) {
    if (!is_within(target->path, "/proc") || is_in_own_proc_directory(target->path)) return -EACCES;
    return adopt_fd(target, openat(target->directory_fd, target->name, O_PATH | O_CLOEXEC));
  }
  memcpy(text, target->path, strlen(target->path) + 1);
  if (on_symlink && append_components(text, target->name, strlen(target->name))) on_symlink(call, text);
  long length = read_symlink(call, target, text);
  /* The symlink has just been replaced, so the same name is resolved again. */
  if (length <= 0) snprintf(text, PATH_MAX, "%s", target->name);
  return length == -ESRCH ? length : 0;
}

/* Whether `components` enter or leave a redirect. If so, `host_path` gets their host path, assuming no symlink. */
static bool crosses_redirect(const Target *target, const char *components, size_t length, char *host_path) {
  char plain_path[PATH_MAX];
  const char *base = *components == '/' ? "/" : target->path;
  if (!has_redirects() || *base != '/') return false;
  memcpy(plain_path, base, strlen(base) + 1);
  memcpy(host_path, base, strlen(base) + 1);
  return append_components(plain_path, components, length) && convert_to_job_path(host_path) &&
         append_components(host_path, components, length) && convert_to_host_path(host_path) &&
         !streq(host_path, plain_path);
}

static long enter_redirect(Target *target, const char *host_path) {
  target->is_redirected = true;
  return adopt_fd(target, open_resolved_fd(AT_FDCWD, host_path, O_PATH | O_DIRECTORY, 0, RESOLVE_NO_SYMLINKS));
}

/* Replaces the target's directory and name, if the name is the path of a redirect, or ".." in its target. */
static long redirect_last_component(Target *target) {
  char host_path[PATH_MAX];
  if (!*target->name || !crosses_redirect(target, target->name, strlen(target->name), host_path)) return 0;
  long result = enter_redirect(target, host_path);
  if (result == 0) memcpy(target->name, ".", 2);
  if (result != -ENOTDIR) return result;
  char *name = strrchr(host_path, '/') + 1;
  snprintf(target->name, sizeof target->name, "%.*s", NAME_MAX, name);
  *name = 0;
  return enter_redirect(target, host_path);
}

/*
 * Descends through `length` bytes of `components`. Fails with ELOOP, leaving the target unchanged, at a symlink or if
 * the components must be entered one at a time.
 */
static long enter_directories(Target *target, char *components, size_t length) {
  bool has_parent_reference = memmem(components, length, "..", 2) != NULL;
  size_t first_length = strcspn(components, "/");
  if (has_parent_reference && has_redirects() && first_length + strspn(components + first_length, "/") < length)
    return -ELOOP;
  char host_path[PATH_MAX];
  if (crosses_redirect(target, components, length, host_path)) return enter_redirect(target, host_path);

  char saved_byte = components[length];
  components[length] = 0;
  int fd = open_resolved_fd(target->directory_fd, components, O_PATH | O_DIRECTORY, 0, RESOLVE_NO_SYMLINKS);
  components[length] = saved_byte;
  /* A directory may be renamed concurrently, so the path after ".." is read from the kernel. */
  if (fd < 0 || has_parent_reference) return adopt_fd(target, fd);
  close_target(target);
  target->directory_fd = fd;
  if (*components == '/') memcpy(target->path, "/", 2);
  return append_components(target->path, components, length) ? 0 : -ENAMETOOLONG;
}

static long set_name(Target *target, const char *name, size_t length) {
  /* The kernel reports a directory error before ENAMETOOLONG, and procfs has no name length limit. */
  if (length > NAME_MAX)
    return fstatat(target->directory_fd, name, &target->status, AT_SYMLINK_NOFOLLOW) ? -errno : -ENAMETOOLONG;
  memcpy(target->name, name, length);
  target->name[length] = 0;
  return 0;
}

/* Resolves and overwrites `path_buffer`, a buffer of PATH_MAX bytes. */
static long walk_path(const Notification *call, char *path_buffer, LastComponent last_mode, Target *target) {
  for (int symlink_count = 0; symlink_count <= MAX_SYMLINKS; symlink_count++) {
    size_t end = strlen(path_buffer), start;
    while (end > 0 && path_buffer[end - 1] == '/') end--;
    for (start = end; start > 0 && path_buffer[start - 1] != '/';) start--;
    target->has_trailing_slash = path_buffer[end] == '/';
    if (*path_buffer == '/') memcpy(target->path, "/", 2);

    /* Most paths have no symlink among their directories, and need one system call. */
    size_t offset = 0, directories_length = end == 0 && *path_buffer ? 1 : start;
    long result = directories_length > 0 ? enter_directories(target, path_buffer, directories_length) : 0;
    if (result == -ELOOP) {
      for (result = 0; result == 0 && offset < start;) {
        size_t length = offset == 0 && *path_buffer == '/' ? 0 : strcspn(path_buffer + offset, "/");
        length += strspn(path_buffer + offset + length, "/");
        result = enter_directories(target, path_buffer + offset, length);
        if (result == 0) offset += length;
      }
    }
    if (result == -ENOENT)
      target->is_parent_missing = convert_to_job_path(target->path) &&
                                  append_components(target->path, path_buffer + offset, strlen(path_buffer + offset)) &&
                                  convert_to_host_path(target->path);
    if (result < 0 && result != -ELOOP) return result;

    bool is_last = result == 0;
    if (is_last) offset = start;
    size_t name_length = strcspn(path_buffer + offset, "/");
    if ((result = set_name(target, path_buffer + offset, name_length)) < 0) return result;
    if (is_last) {
      if (name_length == 0 && *path_buffer) memcpy(target->name, ".", 2);
      if ((result = redirect_last_component(target)) < 0) return result;
      target->exists =
          fstatat(target->directory_fd, target->name, &target->status, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) == 0;
      if (!target->exists && errno != ENOENT) return -errno;
      bool is_following = last_mode == LAST_FOLLOW || (last_mode == LAST_NO_FOLLOW && target->has_trailing_slash);
      if (!target->exists || !S_ISLNK(target->status.st_mode) || !is_following || name_length == 0)
        return name_length == 0 || append_components(target->path, target->name, strlen(target->name)) ? 0
                                                                                                       : -ENAMETOOLONG;
    }

    char text[PATH_MAX];
    if ((result = follow_symlink(call, target, text)) < 0) return result;
    const char *suffix = path_buffer + offset + name_length;
    /* After a magic link, `suffix` is relative to the link's target. */
    const char *prefix = *text || !*suffix ? text : ".";
    size_t prefix_length = strlen(prefix), suffix_length = strlen(suffix);
    if (prefix_length + suffix_length >= PATH_MAX) return -ENAMETOOLONG;
    memmove(path_buffer + prefix_length, suffix, suffix_length + 1);
    memcpy(path_buffer, prefix, prefix_length);
  }
  return -ELOOP;
}

static long attempt_resolution(const Notification *call, int directory_fd, const char *path, LastComponent last_mode,
                               Target *target) {
  close_target(target);
  target->exists = target->is_parent_missing = target->has_trailing_slash = target->is_redirected = false;
  *target->name = *target->path = 0;

  char path_buffer[PATH_MAX];
  *path_buffer = 0;
  if (!append_path(path_buffer, sizeof path_buffer, "%s", path)) return -ENAMETOOLONG;

  long result = *path == '/' ? 0 : open_caller_directory(call, directory_fd, target);
  if (result == 0) result = walk_path(call, path_buffer, last_mode, target);
  if (result < 0) return result;
  if (is_in_own_proc_directory(target->path) || is_in_foreign_procfs(target)) return -EACCES;
  return last_mode != LAST_ENTRY && has_invalid_trailing_slash(target) ? -ENOTDIR : 0;
}

long resolve_path(const Notification *call, int directory_fd, const char *path, LastComponent last_mode,
                  Target *target) {
  for (int attempt = 0;; attempt++) {
    long result = attempt_resolution(call, directory_fd, path, last_mode, target);
    bool has_path = result == 0 || target->is_parent_missing;
    if (!has_path || attempt == MAX_IMPORTED_COMPONENTS || !on_target || !on_target(target)) return result;
  }
}

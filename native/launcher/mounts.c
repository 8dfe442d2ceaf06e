/*
 * Enters a sandbox's mount namespace and runs a list of mount steps. Paths are resolved with RESOLVE_NO_SYMLINKS, so a
 * job that substitutes a symlink can only make a step fail.
 */
#include "mounts.h"
#include "common.h"
#include "descriptors.h"
#include "messages.h"
#include "user.h"
#include <limits.h>
#include <linux/mount.h>
#include <linux/nsfs.h>
#include <linux/openat2.h>
#include <sched.h>
#include <sys/fsuid.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#define NAMESPACE_FD 3  /* the descriptor of the sandbox's mount namespace */
#define UMOUNT_DETACH 2 /* MNT_DETACH; <sys/mount.h> clashes with <linux/mount.h> */
#define RESTRICTED_ATTRIBUTES (MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV)

static int open_path(const char *path) {
  return open_resolved_fd(AT_FDCWD, path, O_PATH | O_NOFOLLOW, 0, RESOLVE_NO_SYMLINKS);
}

static int check_result(long result, const char *operation) {
  if (result < 0) exit_with_errno(operation);
  return result;
}

static int set_attributes(int mount_fd, int flags, struct mount_attr attributes) {
  return syscall(SYS_mount_setattr, mount_fd, "", AT_EMPTY_PATH | flags, &attributes, sizeof attributes);
}

/* Returns a private clone of the mounts at `fd`, so that later mounts do not propagate to the host. Closes `fd`. */
static int copy_tree(int fd, uint64_t attributes, const char *path) {
  int tree_fd =
      check_result(syscall(SYS_open_tree, fd, "", AT_EMPTY_PATH | AT_RECURSIVE | OPEN_TREE_CLONE | O_CLOEXEC), path);
  check_result(
      set_attributes(tree_fd, AT_RECURSIVE, (struct mount_attr){.attr_set = attributes, .propagation = MS_PRIVATE}),
      path);
  close(fd);
  return tree_fd;
}

/* Mounts `tree_fd` on `target_fd` and closes both descriptors. */
static void attach_tree(int tree_fd, int target_fd, const char *path) {
  check_result(syscall(SYS_move_mount, tree_fd, "", target_fd, "", MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH),
               path);
  close(target_fd);
  close(tree_fd);
}

static void attach_at_path(int tree_fd, const char *path) {
  attach_tree(tree_fd, check_result(open_path(path), path), path);
}

/* Bind-mounts the source, or `path` itself, over `path`. */
static void bind_over_path(const char *path, Message *message) {
  const char *source_path = read_string(message);
  uint64_t attributes = read_long(message);
  bool is_optional = read_long(message);
  int target_fd = open_path(path);
  if (target_fd < 0 && is_optional) return;
  check_result(target_fd, path);
  attach_tree(
      copy_tree(*source_path ? check_result(open_path(source_path), source_path) : dup(target_fd), attributes, path),
      target_fd, path);
}

/* Opens the parent directory of `path` and sets `*name` to the last component. */
static int open_parent(char *path, char **name) {
  char *slash = strrchr(path, '/');
  errno = EINVAL;
  if (!slash) exit_with_errno(path);
  *slash = 0;
  int parent_fd = open_path(slash == path ? "/" : path);
  *slash = '/';
  *name = slash + 1;
  return check_result(parent_fd, path);
}

static void create_entry(const char *kind, char *path, Message *message) {
  char *name;
  int parent_fd = open_parent(path, &name);
  if (streq(kind, "directory")) check_result(mkdirat(parent_fd, name, read_long(message)), path);
  else if (streq(kind, "symlink")) check_result(symlinkat(read_string(message), parent_fd, name), path);
  else {
    int file_fd = check_result(openat(parent_fd, name, O_WRONLY | O_CREAT | O_EXCL, read_long(message)), path);
    const char *content = read_string(message);
    if (write(file_fd, content, message->length) != (ssize_t)message->length) exit_with_errno(path);
    close(file_fd);
  }
  close(parent_fd);
}

static void mount_filesystem(const char *path, Message *message) {
  const char *type = read_string(message);
  int context_fd = check_result(syscall(SYS_fsopen, type, 0), type);
  char **options = read_string_list(message);
  for (char **option = options; *option; option++) {
    char *value = strchr(*option, '=');
    if (value) *value++ = 0;
    check_result(syscall(SYS_fsconfig, context_fd, value ? FSCONFIG_SET_STRING : FSCONFIG_SET_FLAG, *option, value, 0),
                 type);
  }
  free(options);
  check_result(syscall(SYS_fsconfig, context_fd, FSCONFIG_CMD_CREATE, NULL, NULL, 0), type);
  attach_at_path(check_result(syscall(SYS_fsmount, context_fd, 0, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV), type), path);
  close(context_fd);
}

static void run_step(Message *message, const int *tree_fds, long tree_count) {
  const char *kind = read_string(message);
  char *path = read_string(message);
  if (streq(kind, "directory") || streq(kind, "file") || streq(kind, "symlink")) {
    create_entry(kind, path, message);
  } else if (streq(kind, "host")) {
    long index = read_long(message);
    attach_at_path(index >= 0 && index < tree_count ? tree_fds[index] : -1, path);
  } else if (streq(kind, "bind")) {
    bind_over_path(path, message);
  } else if (streq(kind, "filesystem")) {
    mount_filesystem(path, message);
  } else if (streq(kind, "readonly") || streq(kind, "freeze")) {
    int mount_fd = check_result(open_path(path), path);
    struct mount_attr read_only_attributes = {.attr_set = MOUNT_ATTR_RDONLY},
                      restricted_attributes = {RESTRICTED_ATTRIBUTES, .propagation = MS_PRIVATE};
    check_result(streq(kind, "freeze") ? set_attributes(mount_fd, AT_RECURSIVE, restricted_attributes)
                                       : set_attributes(mount_fd, 0, read_only_attributes),
                 path);
    close(mount_fd);
  } else if (streq(kind, "unmount")) {
    check_result(syscall(SYS_umount2, path, UMOUNT_DETACH | 8 /* UMOUNT_NOFOLLOW */), path);
  } else {
    errno = EBADMSG;
    exit_with_errno(kind);
  }
}

/* Clones the mounts at a host path. With an id map, the mapped owner's files belong to the job. */
static int copy_host_tree(Message *message, User user) {
  const char *path = read_string(message);
  uint64_t attributes = read_long(message);
  long id_map_fd = read_long(message), is_required = read_long(message), is_daemon_path = read_long(message);
  /* Without an id map, resolve a grant with the sandbox user's credentials instead of root's. */
  bool uses_user_credentials = user.uid >= 0 && id_map_fd < 0 && !is_daemon_path;
  if (uses_user_credentials) setfsgid(user.gid), setfsuid(user.uid);
  int source_fd = check_result(open_path(path), path);
  if (uses_user_credentials) setfsuid(0), setfsgid(0);
  int tree_fd = copy_tree(source_fd, attributes, path);
  if (id_map_fd < 0) return tree_fd;
  struct mount_attr id_map_attributes = {.attr_set = MOUNT_ATTR_IDMAP, .userns_fd = id_map_fd};
  /* A submount may not support id maps. Its files then keep their host owner. */
  if (set_attributes(tree_fd, AT_RECURSIVE, id_map_attributes) && set_attributes(tree_fd, 0, id_map_attributes) &&
      is_required) {
    dprintf(2, "id map: ");
    exit_with_errno(path);
  }
  return tree_fd;
}

int run_mount_steps(Message *message) {
  User user = read_user(message);
  long tree_count = read_count(message);
  struct stat current_namespace, sandbox_namespace;
  if (stat("/proc/self/ns/mnt", &current_namespace) || fstat(NAMESPACE_FD, &sandbox_namespace))
    exit_with_errno("mount namespace");
  errno = EPERM;
  if (current_namespace.st_ino == sandbox_namespace.st_ino) exit_with_errno("the sandbox shares the host's mounts");
  int user_namespace_fd = check_result(ioctl(NAMESPACE_FD, NS_GET_USERNS), "user namespace");

  /* Root may clone the host's mounts. Any other user first needs a mount namespace in which it is privileged. */
  bool is_root = user.uid >= 0;
  if (!is_root)
    check_result(setns(user_namespace_fd, CLONE_NEWUSER) || unshare(CLONE_NEWNS) ? -1 : 0, "setns into the sandbox");
  int *tree_fds = calloc(tree_count + 1, sizeof *tree_fds);
  if (!tree_fds) exit_with_errno("calloc");
  for (long i = 0; i < tree_count; i++) tree_fds[i] = copy_host_tree(message, user);
  switch_user(user);
  /* EINVAL means that the sandbox has no user namespace of its own. */
  if (is_root && setns(user_namespace_fd, CLONE_NEWUSER) && errno != EINVAL) exit_with_errno("setns into the sandbox");
  check_result(setns(NAMESPACE_FD, CLONE_NEWNS), "setns into the sandbox");

  umask(0);
  while (has_next_field(message)) run_step(message, tree_fds, tree_count);
  free(tree_fds);
  dprintf(1, "done");
  return 0;
}

/* Loads seccomp filters and Landlock rulesets from inside the sandbox. */
#include "confinement.h"
#include "common.h"
#include "descriptors.h"
#include "messages.h"
#include <linux/filter.h>
#include <linux/openat2.h>
#include <linux/seccomp.h>

/* Loads the next field as a seccomp filter. Returns the listener if `flags` requests one. */
int load_filter(Message *message, unsigned long flags) {
  const char *bytes = read_string(message);
  struct sock_fprog program = {message->length / sizeof(struct sock_filter), malloc(message->length + 1)};
  if (!program.filter) exit_with_errno("malloc");
  memcpy(program.filter, bytes, message->length);
  /* Older kernels reject unknown flags with EINVAL, so retry without the newest ones. */
  const unsigned long omitted_flags[] = {0, RESTART_BEFORE_RECV, RESTART_BEFORE_RECV | WAIT_KILLABLE_RECV};
  int result = -1;
  errno = EINVAL;
  for (int i = 0; i < 3 && result < 0 && errno == EINVAL; i++)
    result = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags & ~omitted_flags[i], &program);
  if (result < 0) exit_with_errno("seccomp");
  free(program.filter);
  return result;
}

static void add_path_rule(int ruleset_fd, int fd, uint64_t allowed_access, const char *path) {
  struct __attribute__((packed)) {
    uint64_t allowed_access;
    int32_t fd;
  } rule = {allowed_access, fd};
  if (fd < 0 || syscall(SYS_landlock_add_rule, ruleset_fd, 1 /* LANDLOCK_RULE_PATH_BENEATH */, &rule, 0))
    exit_with_errno(path);
}

/*
 * Reads three handled-access masks and a counted list of (path, allowed access). An empty path means `terminal_fd`, if
 * that is a TTY. Returns the Landlock ruleset, or -1 if it handles no file access.
 */
int create_ruleset(Message *message, int terminal_fd) {
  uint64_t handled_access[3] = {0};
  for (int i = 0; i < 3; i++) handled_access[i] = read_long(message);
  int ruleset_fd =
      handled_access[0] ? syscall(SYS_landlock_create_ruleset, handled_access, sizeof handled_access, 0) : -1;
  if (handled_access[0] && ruleset_fd < 0) exit_with_errno("landlock");
  for (long remaining_count = read_long(message); remaining_count > 0; remaining_count--) {
    const char *path = read_string(message);
    uint64_t allowed_access = read_long(message);
    if (!*path && isatty(terminal_fd)) add_path_rule(ruleset_fd, terminal_fd, allowed_access, "terminal");
    if (!*path) continue;
    int fd = open_resolved_fd(AT_FDCWD, path, O_PATH, 0, RESOLVE_NO_SYMLINKS);
    add_path_rule(ruleset_fd, fd, allowed_access, path);
    close(fd);
  }
  return ruleset_fd;
}

void enforce_ruleset(int ruleset_fd) {
  if (ruleset_fd >= 0 && (syscall(SYS_landlock_restrict_self, ruleset_fd, 0) || close(ruleset_fd)))
    exit_with_errno("landlock");
}

/* Loads a counted list of seccomp filters, then enforces a Landlock ruleset. */
void apply_confinement(Message *message) {
  for (long remaining_count = read_long(message); remaining_count > 0; remaining_count--) load_filter(message, 0);
  enforce_ruleset(create_ruleset(message, -1));
}

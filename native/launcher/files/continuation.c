#include "continuation.h"
#include "daemon.h"
#include "redirects.h"
#include "restart.h"

#define SCRIPT_HEADER_BYTES 256 /* BINPRM_BUF_SIZE */

/* Parses the "#!" line as the kernel does, into the interpreter and at most one argument. Returns their count. */
static int read_interpreter(const Target *script, char *header, const char **words) {
  bool is_executable = S_ISREG(script->status.st_mode) &&
                       !syscall(SYS_faccessat2, script->directory_fd, script->name, X_OK, AT_EMPTY_PATH);
  int fd = is_executable ? open_target(script, O_RDONLY | O_NONBLOCK | O_NOCTTY, 0) : -1;
  if (fd < 0) return 0;
  ssize_t length = pread(fd, header, SCRIPT_HEADER_BYTES - 1, 0);
  close(fd);
  if (length < 2 || header[0] != '#' || header[1] != '!') return 0;
  header[length] = 0;
  char *end = header + strcspn(header, "\n");
  while (end[-1] == ' ' || end[-1] == '\t') end--;
  *end = 0;
  words[0] = header + 2 + strspn(header + 2, " \t");
  end = (char *)words[0] + strcspn(words[0], " \t");
  words[1] = end + strspn(end, " \t");
  *end = 0;
  return !*words[0] ? 0 : *words[1] ? 2 : 1;
}

/* A path can cross a redirect and still be its own host path, as that of a grant in /tmp does. */
static bool needs_restart(const char *path, const Target *target) {
  return target->is_redirected && !streq(path, target->path);
}

static long restart_on_target(const Notification *call, const Target *target, const char *const *argv, int argv_count) {
  bool is_path_second_argument =
      call->nr == SYS_openat || call->nr == SYS_execveat || call->nr == SYS_inotify_add_watch;
  long result = restart_call(call, is_path_second_argument, target->path, argv, argv_count);
  if (result == -EACCES) report_operation("untraceable", 0, "file", target->path);
  return result;
}

long continue_call(const Notification *call, const char *path, const Target *target) {
  if (!has_redirects()) return CONTINUE_SYSCALL;
  char header[SCRIPT_HEADER_BYTES];
  const char *argv[3];
  int word_count = call->nr == SYS_execve ? read_interpreter(target, header, argv) : 0;
  if (word_count > 0) {
    SCOPED_TARGET(interpreter);
    long result = resolve_path(call, AT_FDCWD, argv[0], LAST_FOLLOW, &interpreter);
    if (result < 0 || !interpreter.exists) return result < 0 ? result : -ENOENT;
    /* Executing the interpreter directly also passes it the job's original `path` of the script. */
    argv[word_count] = path;
    if (needs_restart(argv[0], &interpreter) || needs_restart(path, target))
      return restart_on_target(call, &interpreter, argv, word_count + 1);
  }
  return needs_restart(path, target) ? restart_on_target(call, target, NULL, 0) : CONTINUE_SYSCALL;
}

/* The operating-system-specific part of init. */
#include "platform.h"
#include "command.h"
#include "common.h"
#include "confinement.h"
#include "descriptors.h"
#include "files/redirects.h"
#include "files/resolver.h"
#include "messages.h"
#include "process.h"
#include "supervisor-table.h"
#include <linux/openat2.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

/*
 * Kills each child that is not a supervisor, with its descendants: such a child was reparented when its supervisor
 * died. Descendants are killed immediately, since one that traces its parent can block the parent's exit.
 */
bool kill_orphans(void) {
  FILE *children_file = fopen("/proc/thread-self/children", "re");
  if (!children_file) exit_with_errno("/proc/thread-self/children");
  bool has_orphans = false;
  for (pid_t pid; fscanf(children_file, "%d", &pid) == 1;) {
    if (find_supervisor(pid)) continue;
    walk_process_tree(pid, 1 << 16, SIGKILL);
    has_orphans = true;
  }
  fclose(children_file);
  return has_orphans;
}

/* Does nothing as PID 1, whose exit makes the kernel kill the namespace. */
void kill_descendants(void) {
  supervisor_count = 0;
  for (int attempt = 0; getpid() != 1 && kill_orphans() && attempt < 10000; attempt++, usleep(1000))
    while (waitpid(-1, NULL, WNOHANG | __WALL) > 0) continue;
}

static long send_fd_to_daemon(int fd) {
  if (fd < 0) return -1;
  send_fd(CONTROL_FD, fd);
  return 0;
}

void prepare_init(void) {
  /* Makes the OOM killer select a job before any host process. */
  int score_fd = open("/proc/self/oom_score_adj", O_WRONLY);
  if (score_fd >= 0 && write(score_fd, "1000", 4)) close(score_fd);
  if (send_fd_to_daemon(open("/proc/self/ns/mnt", O_RDONLY)) || send_fd_to_daemon(open("/proc", O_RDONLY)))
    exit_with_errno("/proc");
  /* Jobs have the same uid. A non-dumpable process cannot be traced, and its /proc/PID/fd is inaccessible. */
  if (prctl(PR_SET_DUMPABLE, 0) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_CHILD_SUBREAPER, 1))
    exit_with_errno("prctl");
  prctl(PR_SET_NAME, "cordon");
  umask(0);

  /* Resets all dispositions, since Node ignores SIGPIPE. The libc wrapper would skip its two reserved signals. */
  for (int signal = 1; signal < NSIG; signal++) syscall(SYS_rt_sigaction, signal, (long[4]){0}, NULL, 8);
}

int open_signal_fd(void) {
  sigset_t signals;
  sigfillset(&signals);
  int signal_fd = signalfd(-1, &signals, SFD_CLOEXEC);
  if (signal_fd < 0) exit_with_errno("signalfd");
  return signal_fd;
}

/* Runs with the job's credentials and mounts. Paths are relative to `fds[0]` if `fd_count` is not 0. */
long handle_platform_request(const char *request, Message *message, int *fds, int fd_count) {
  if (streq(request, "confine")) return apply_confinement(message), 0;
  if (streq(request, "redirect")) return configure_redirects(message), 0;
  if (streq(request, "check")) {
    const char *failure = find_failed_check(message);
    if (failure) dprintf(2, "the launcher is not confined: %s\n", failure), _exit(125);
    return 0;
  }
  if (streq(request, "socket")) {
    int domain = read_long(message), type = read_long(message);
    return send_fd_to_daemon(socket(domain, type, read_long(message)));
  }
  int directory_fd = fd_count ? fds[0] : AT_FDCWD;
  const char *path = read_string(message);
  if (streq(request, "open")) {
    /* A magic link such as /proc/self/fd/3 would expose init's descriptors to the job. */
    long flags = read_long(message), mode = read_long(message);
    SCOPED_TARGET(target);
    target.is_redirected = false;
    LastComponent last_mode = flags & O_NOFOLLOW ? LAST_NO_FOLLOW : LAST_FOLLOW;
    long result = has_redirects() && *path == '/' ? resolve_path(NULL, AT_FDCWD, path, last_mode, &target) : 0;
    if (!target.is_redirected)
      return send_fd_to_daemon(open_resolved_fd(directory_fd, path, flags, mode, RESOLVE_NO_MAGICLINKS));
    errno = (int)-result;
    return result < 0 ? -1 : send_fd_to_daemon(open_target(&target, (int)flags, mode));
  }
  if (streq(request, "mkdir")) return mkdirat(directory_fd, path, read_long(message));
  if (streq(request, "rename")) {
    /* `fds[1]` is an O_TMPFILE file. linkat() cannot replace a file, so link it at `path` and then rename it. */
    char tmpfile_path[32];
    snprintf(tmpfile_path, sizeof tmpfile_path, "/proc/self/fd/%d", fd_count > 1 ? fds[1] : -1);
    if (fd_count > 1 && linkat(AT_FDCWD, tmpfile_path, directory_fd, path, AT_SYMLINK_FOLLOW)) return -1;
    return renameat(directory_fd, path, directory_fd, read_string(message));
  }
  if (streq(request, "unlink")) return unlinkat(directory_fd, path, read_long(message));
  errno = ENOSYS;
  return -1;
}

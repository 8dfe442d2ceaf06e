/*
 * Replaces the cleanup that a PID namespace provides. The reaper is init's parent, outside the job's signal scope. It
 * kills all descendants when init or the daemon exits.
 */
#include "reaper.h"
#include "common.h"
#include "descriptors.h"
#include "init.h"
#include "platform.h"
#include "task-limit.h"
#include <linux/capability.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>

static void drop_capabilities(void) {
  /* Only root can empty the bounding set. With no_new_privs, nothing can be gained from it anyway. */
  for (int capability = 0; prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0;) capability++;
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  if (syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){0})) exit_with_errno("capabilities");
}

void run_reaper(void) {
  close_fds_from(EVENT_FD + 1);
  setsid();
  drop_capabilities();
  create_task_counter();
  if (prctl(PR_SET_CHILD_SUBREAPER, 1)) exit_with_errno("PR_SET_CHILD_SUBREAPER");
  sigset_t signals;
  sigfillset(&signals);
  sigprocmask(SIG_SETMASK, &signals, NULL);
  pid_t reaper_pid = getpid(), init_pid = fork();
  if (init_pid < 0) exit_with_errno("fork");
  /* SIGCHLD wakes init, which then detects that its parent pid changed. */
  if (init_pid == 0 && prctl(PR_SET_PDEATHSIG, SIGCHLD)) exit_with_errno("prctl");
  if (init_pid == 0) run_init(reaper_pid);
  close(EVENT_FD);
  prctl(PR_SET_DUMPABLE, 0);
  prctl(PR_SET_NAME, "cordon-reaper");

  /* SIGCHLD also arrives if a job stops init, which is handled like an exit. */
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  struct pollfd poll_fds[] = {{CONTROL_FD, POLLRDHUP, 0}, {signalfd(-1, &signals, 0), POLLIN, 0}};
  while (poll_fds[1].fd >= 0 && poll(poll_fds, 2, -1) < 0 && errno == EINTR) continue;
  kill_descendants();
  _exit(0);
}

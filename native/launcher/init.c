/*
 * The sandbox's init process. Forks a supervisor for each command and kills the orphans of an exited supervisor. Exits
 * when the daemon closes CONTROL_FD, which terminates the sandbox.
 */
#include "init.h"
#include "command.h"
#include "common.h"
#include "descriptors.h"
#include "messages.h"
#include "platform.h"
#include "supervisor-table.h"
#include "supervisor.h"
#include <poll.h>

/* Returns true while orphans remain. Sends "reaped" for an exited supervisor only when none remains. */
static bool reap_children(void) {
  static Supervisor orphan_usage;
  int status;
  struct rusage usage;
  for (pid_t pid; (pid = wait4(-1, &status, WNOHANG | WUNTRACED | WAIT_ALL_CHILDREN, &usage)) > 0;) {
    Supervisor *supervisor = find_supervisor(pid);
    if (WIFSTOPPED(status)) {
      kill(pid, supervisor ? SIGCONT : SIGKILL);
      continue;
    }
    if (supervisor) supervisor->has_exited = true;
    else supervisor = &orphan_usage;
    supervisor->cpu_microseconds += get_cpu_microseconds(&usage);
    if (get_peak_kilobytes(&usage) > supervisor->peak_kilobytes)
      supervisor->peak_kilobytes = get_peak_kilobytes(&usage);
  }
  if (kill_orphans()) return true;
  for (int i = supervisor_count; i-- > 0;) {
    Supervisor exited_supervisor = supervisors[i];
    if (!exited_supervisor.has_exited) continue;
    long peak_kilobytes = exited_supervisor.peak_kilobytes > orphan_usage.peak_kilobytes
                              ? exited_supervisor.peak_kilobytes
                              : orphan_usage.peak_kilobytes;
    send_message(EVENT_FD, "snnn", "reaped", (long)exited_supervisor.pid,
                 exited_supervisor.cpu_microseconds + orphan_usage.cpu_microseconds, peak_kilobytes);
    orphan_usage = (Supervisor){0};
    supervisors[i] = supervisors[--supervisor_count];
  }
  return false;
}

static long spawn_supervisor(Message *message, int *fds, int fd_count) {
  errno = EAGAIN;
  pid_t pid = supervisor_count < MAX_SUPERVISORS ? fork() : -1;
  if (pid == 0) run_supervisor(message, fds, fd_count);
  if (pid > 0) supervisors[supervisor_count++] = (Supervisor){.pid = pid};
  return pid;
}

static long handle_request(Message *message, int *fds, int fd_count) {
  const char *request = read_string(message);
  if (streq(request, "spawn")) return spawn_supervisor(message, fds, fd_count);
  if (streq(request, "kill")) {
    pid_t pid = read_long(message);
    return find_supervisor(pid) ? kill(pid, read_long(message)) : 0;
  }
  return handle_platform_request(request, message, fds, fd_count);
}

/* `reaper_pid` is 0 if the sandbox has no reaper. */
void run_init(pid_t reaper_pid) {
  close_fds_from(EVENT_FD + 1);
  prepare_init();
  sigset_t signals;
  sigfillset(&signals);
  sigprocmask(SIG_SETMASK, &signals, NULL);
  struct pollfd poll_fds[] = {{CONTROL_FD, POLLIN, 0}, {open_signal_fd(), POLLIN, 0}};
  send_message(EVENT_FD, "sn", "ready", (long)getpid());

  for (bool has_orphans = false;;) {
    /* Without the reaper, a job could outlive the sandbox by killing init. */
    if (reaper_pid && getppid() != reaper_pid) kill_descendants(), _exit(125);
    if (poll(poll_fds, 2, has_orphans ? 1 : -1) < 0) {
      if (errno != EINTR) exit_with_errno("poll");
      continue;
    }
    if (has_orphans || poll_fds[1].revents) {
      if (poll_fds[1].revents) consume_signal(poll_fds[1].fd);
      has_orphans = reap_children();
    }
    if (!poll_fds[0].revents) continue;
    Message message;
    int fds[MAX_FDS], fd_count = receive_fds(CONTROL_FD, &message, fds);
    if (fd_count < 0) kill_descendants(), _exit(0);
    long result = handle_request(&message, fds, fd_count);
    send_message(EVENT_FD, "sn", "result", result < 0 ? -(long)errno : result);
    while (fd_count > 0) close(fds[--fd_count]);
  }
}

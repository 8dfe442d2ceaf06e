/* The operating-system-specific part of init. */
#include "../platform.h"
#include "../common.h"
#include "../messages.h"
#include "../supervisor-table.h"
#include "process-tags.h"
#include <libproc.h>
#include <mach/mach_time.h>

static int wake_fd;
static uint64_t cpu_ticks, memory_bytes;

static void handle_sigchld(int signal) {
  int saved_errno = errno;
  if (write(wake_fd, &signal, 1) < 0) errno = saved_errno;
}

int open_signal_fd(void) {
  int fd_pair[2];
  if (pipe(fd_pair) || fcntl(wake_fd = fd_pair[1], F_SETFL, O_NONBLOCK)) exit_with_errno("pipe");
  sigset_t sigchld_set;
  sigemptyset(&sigchld_set);
  sigaddset(&sigchld_set, SIGCHLD);
  sigaction(SIGCHLD, &(struct sigaction){.sa_handler = handle_sigchld, .sa_flags = SA_RESTART}, NULL);
  sigprocmask(SIG_UNBLOCK, &sigchld_set, NULL);
  return fd_pair[0];
}

void prepare_init(void) {
  setsid();
  generate_tag_secrets();
  /* Node ignores SIGPIPE, and jobs would inherit that. */
  for (int signal_number = 1; signal_number < NSIG; signal_number++) signal(signal_number, SIG_DFL);
}

bool kill_orphans(void) {
  bool has_orphans = false;
  for (int i = 0; i < supervisor_count; i++)
    if (supervisors[i].has_exited && kill_command_processes(supervisors[i].pid)) has_orphans = true;
  return has_orphans;
}

void kill_descendants(void) {
  for (int i = 0; i < supervisor_count; i++) {
    if (!supervisors[i].has_exited && kill(supervisors[i].pid, SIGKILL) == 0) waitpid(supervisors[i].pid, NULL, 0);
    supervisors[i].has_exited = true;
  }
  while (kill_orphans()) usleep(1000);
}

static void add_usage(pid_t pid) {
  struct rusage_info_v2 usage;
  if (proc_pid_rusage(pid, RUSAGE_INFO_V2, (rusage_info_t *)&usage)) return;
  cpu_ticks += usage.ri_user_time + usage.ri_system_time + usage.ri_child_user_time + usage.ri_child_system_time;
  memory_bytes += usage.ri_phys_footprint;
}

/* On macOS init is unconfined, so it serves no file or socket requests. */
long handle_platform_request(const char *request, Message *message, int *fds, int fd_count) {
  (void)fds, (void)fd_count;
  if (streq(request, "memory")) {
    pid_t supervisor_pid = read_long(message);
    cpu_ticks = memory_bytes = 0;
    /* The supervisor's usage includes the CPU time of its reaped child. Its memory is not counted. */
    add_usage(supervisor_pid);
    memory_bytes = 0;
    visit_command_processes(supervisor_pid, add_usage);
    return memory_bytes;
  }
  /* Returns the CPU time in microseconds, as measured by the last "memory" request. */
  mach_timebase_info_data_t timebase;
  if (streq(request, "cpu") && mach_timebase_info(&timebase) == 0)
    return cpu_ticks * timebase.numer / timebase.denom / 1000;
  errno = ENOSYS;
  return -1;
}

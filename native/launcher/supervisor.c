/*
 * A supervisor runs one command. It is forked in advance and verifies its confinement first. As a subreaper it adopts
 * the command's orphans, and it exits after the last descendant.
 */
#include "supervisor.h"
#include "broker.h"
#include "command.h"
#include "common.h"
#include "confinement.h"
#include "descriptors.h"
#include "files/calls.h"
#include "files/failures.h"
#include "files/history.h"
#include "files/open.h"
#include "files/redirects.h"
#include "files/restart.h"
#include "files/writes.h"
#include "messages.h"
#include "network/interfaces.h"
#include "path.h"
#include "program-search.h"
#include "task-limit.h"
#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/time.h>

#define BURST_MICROSECONDS 2000
/* SECCOMP_IOCTL_NOTIF_SET_FLAGS, of Linux 6.6. Its only flag is SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP. */
#define SET_NOTIFICATION_FLAGS _IOW('!', 4, uint64_t)

/* The daemon passes these after the job's own descriptors, and before the channel. */
enum { RESPONSE_FD_OFFSET = 2, LOCK_FD_OFFSET = 1 };

/* Memory shared by the supervisor and the job until execve(). */
typedef struct {
  Message filters;
  int channel, ruleset, listener, command_event_fd;
  BrokerConfig broker;
  long max_tasks;
  ProgramSearch program_search;
} SpawnState;

static SpawnState *spawn_state;
/* The signal mask while the supervisor waits. At any other time, all signals are blocked. */
static sigset_t waiting_mask;
static volatile sig_atomic_t has_signal, has_child_exited;

static long defer_to_task_limit(long requested_limit) {
  spawn_state->max_tasks = requested_limit;
  return -1;
}

/*
 * Receives the command and executes it. The supervisor is suspended until execve(), so after the broker's filter is
 * loaded this function must make no system call that triggers a notification.
 */
static int exec_job(void *unused) {
  (void)unused;
  int channel = spawn_state->channel, null_fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
  enforce_ruleset(spawn_state->ruleset);
  /* The job's own filter forbids creating a listener, so it is loaded second. */
  Message job_filter = spawn_state->filters;
  read_string(&spawn_state->filters);
  spawn_state->listener = load_broker_filter(&spawn_state->filters);
  load_filter(&job_filter, 0);
  start_session();
  Command command = receive_command(channel, null_fd);
  bool intercepts_execve = spawn_state->broker.intercepts_execve;
  if (intercepts_execve) {
    request_program_search(&spawn_state->program_search, command.argv[0]);
    syscall(SYS_close_range, ~0U, ~0U, 2 /* CLOSE_RANGE_UNSHARE */);
    eventfd_write(spawn_state->command_event_fd, 1);
  }
  /* The broker cannot read the arguments of this process's chdir(), since it is not dumpable yet. */
  char cwd[PATH_MAX] = "";
  if (append_path(cwd, sizeof cwd, "%s", command.cwd) && convert_to_host_path(cwd)) command.cwd = cwd;
  prepare_command(&command, channel, spawn_state->broker.limits_tasks ? defer_to_task_limit : NULL);
  if (intercepts_execve) {
    /* The supervisor finishes the search before it handles the chdir(). */
    char program_path[PATH_MAX] = "";
    if (spawn_state->program_search.has_result)
      append_path(program_path, sizeof program_path, "%s", spawn_state->program_search.result_path);
    /* The broker must read the execve() path. That permits ptrace too, so the launcher's state is dropped first. */
    close_fds_from(channel - RESPONSE_FD_OFFSET);
    munmap(spawn_state, sizeof *spawn_state);
    unmap_task_counter();
    prctl(PR_SET_DUMPABLE, 1);
    /* If this fails, exec_command() repeats the whole search. */
    if (*program_path) execv(program_path, command.argv);
  }
  exec_command(&command);
}

/*
 * CLONE_FILES gives the supervisor the listener of a filter that applies only to the child. CLONE_VFORK suspends the
 * supervisor until execve(). If execve() itself triggers a notification, the supervisor waits only
 * until the child has its command and its own descriptor table, or has exited.
 */
static pid_t start_job(void) {
  static _Alignas(16) char stack[8 << 20];
  bool intercepts_execve = spawn_state->broker.intercepts_execve;
  int clone_flags = CLONE_FILES | (intercepts_execve ? CLONE_PIDFD : CLONE_VM | CLONE_VFORK), pidfd = -1;
  if (intercepts_execve && (spawn_state->command_event_fd = eventfd(0, EFD_CLOEXEC)) < 0) exit_with_errno("eventfd");
  pid_t job_pid = clone(exec_job, stack + sizeof stack, clone_flags | SIGCHLD, NULL, &pidfd);
  if (job_pid < 0) send_message(spawn_state->channel, "ssn", "failed", "fork", (long)errno), _exit(125);
  struct pollfd poll_fds[] = {{spawn_state->command_event_fd, POLLIN, 0}, {pidfd, POLLIN, 0}};
  while (intercepts_execve && poll(poll_fds, 2, -1) < 0 && errno == EINTR) continue;
  return job_pid;
}

/* Reports the exit of `job_pid` and whether descendants remain. Exits when no child remains. */
static void reap_children(pid_t job_pid, int channel) {
  int status, job_status = -1;
  pid_t pid;
  while ((pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0)
    if (!handle_trace_event(pid, status) && pid == job_pid) job_status = status;
  sweep_tracked_files();
  if (job_status > 0) report_failure_records();
  if (job_status >= 0) report_exit(channel, job_status, pid == 0);
  if (pid < 0) _exit(0);
}

static void handle_request(int channel, pid_t job_pid) {
  Message request;
  if (!read_message(channel, &request)) _exit(0);
  const char *name = read_string(&request);
  if (streq(name, "setVirtualPaths")) return update_quarantined_files(&request);
  if (streq(name, "sweep")) sweep_tracked_files(), send_message(channel, "s", "swept");
  else if (streq(name, "rotate")) rotate_recording();
  else if (streq(name, "signal")) kill(-job_pid, (int)read_long(&request));
  else set_full_directory(read_string(&request));
  free(request.start);
}

static void record_signal(int signal_number) {
  has_signal = true;
  if (signal_number == SIGCHLD) has_child_exited = true;
}

/* Makes a child's exit, a request on `channel` or a netlink socket, and the timer interrupt a wait. */
static void enable_signals(int channel) {
  sigfillset(&waiting_mask);
  const int signal_numbers[] = {SIGCHLD, SIGIO, SIGALRM};
  for (int index = 0; index < 3; index++) {
    sigaction(signal_numbers[index], &(struct sigaction){.sa_handler = record_signal}, NULL);
    sigdelset(&waiting_mask, signal_numbers[index]);
  }
  if (fcntl(channel, F_SETOWN, getpid()) || fcntl(channel, F_SETFL, O_ASYNC)) exit_with_errno("fcntl");
}

static void handle_pending_requests(int channel, pid_t job_pid) {
  while (poll(&(struct pollfd){channel, POLLIN, 0}, 1, 0) > 0) handle_request(channel, job_pid);
}

/*
 * Makes the job and the broker wake each other on the same CPU, which is faster than waking an idle one. That would
 * move all of a job's threads to one CPU, so it applies only to the first burst: the PATH search and the dynamic
 * loader.
 */
static void set_synchronous_wake_up(int listener, bool is_enabled) {
  static bool was_enabled;
  if (is_enabled != was_enabled) ioctl(listener, SET_NOTIFICATION_FLAGS, (unsigned long)is_enabled);
  was_enabled = is_enabled;
}

/*
 * Handles notifications until a signal arrives. Blocking in the ioctl is faster than a poll() for each call. The timer
 * ends the burst, and repeats in case its signal arrives just before the ioctl.
 */
static void handle_notification_burst(int listener, int channel, pid_t job_pid) {
  struct timeval period = {0, BURST_MICROSECONDS};
  setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL);
  for (has_signal = false; !has_signal;) {
    struct seccomp_notif notification = {0};
    sigset_t blocking_mask;
    sigprocmask(SIG_SETMASK, &waiting_mask, &blocking_mask);
    bool has_notification = !has_signal && ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &notification) == 0;
    sigprocmask(SIG_SETMASK, &blocking_mask, NULL);
    if (!has_notification) break;
    /* A request has priority, since it may change the result of the call. */
    if (has_signal) handle_pending_requests(channel, job_pid);
    handle_notification(listener, &notification);
  }
  setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
  set_synchronous_wake_up(listener, false);
}

void run_supervisor(Message *setup, int *fds, int fd_count) {
  int channel = remap_fds(fds, fd_count), response_fd = channel - RESPONSE_FD_OFFSET,
      lock_fd = channel - LOCK_FD_OFFSET;
  if (fcntl(response_fd, F_SETFD, FD_CLOEXEC) || fcntl(lock_fd, F_SETFD, FD_CLOEXEC)) exit_with_errno("fcntl");
  connect_daemon(channel, response_fd);
  /* The broker keeps pointers into the setup, whose buffer the daemon's responses would overwrite. */
  Message setup_copy = copy_message(setup), *message = &setup_copy;
  const char *failed_check = find_failed_check(message);
  if (failed_check) send_message(channel, "ss", "unconfined", failed_check), _exit(125);
  if (prctl(PR_SET_CHILD_SUBREAPER, 1)) exit_with_errno("subreaper");
  spawn_state = mmap(NULL, sizeof *spawn_state, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (spawn_state == MAP_FAILED) exit_with_errno("mmap");
  *spawn_state = (SpawnState){.channel = channel, .listener = -1, .broker = configure_broker(message, lock_fd)};
  set_task_limit(&spawn_state->max_tasks);
  spawn_state->ruleset = create_ruleset(message, 0);
  spawn_state->filters = *message;

  pid_t job_pid = start_job();
  for (int fd = 0; fd < response_fd; fd++) close(fd);
  enable_signals(channel);
  run_program_search(&spawn_state->program_search);
  set_synchronous_wake_up(spawn_state->listener, true);
  struct pollfd poll_fds[] = {{spawn_state->listener, POLLIN, 0}, {channel, POLLIN, 0}};
  for (;;) {
    poll_netlink_sockets();
    int delay_ms = poll_file_calls();
    struct timespec delay = {0, delay_ms * 1000000L};
    if (ppoll(poll_fds, 2, delay_ms < 0 ? NULL : &delay, &waiting_mask) < 0 && errno != EINTR) _exit(125);
    if (poll_fds[1].revents) handle_request(channel, job_pid);
    else if (poll_fds[0].revents & POLLIN) handle_notification_burst(spawn_state->listener, channel, job_pid);
    if (poll_fds[0].revents & POLLHUP) poll_fds[0].fd = -1;
    if (has_child_exited) has_child_exited = false, reap_children(job_pid, channel);
  }
}

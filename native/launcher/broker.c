/*
 * Receives the job's intercepted system calls, and executes or denies them. The broker operates on its own copy of each
 * path and address, so a job cannot change them after the check. If it exits, the kernel fails them with ENOSYS.
 */
#include "broker.h"
#include "broker-sockets.h"
#include "common.h"
#include "confinement.h"
#include "files/calls.h"
#include "files/failures.h"
#include "files/restart.h"
#include "files/terminals.h"
#include "messages.h"
#include "network/interfaces.h"
#include "notification.h"
#include "process.h"
#include "task-limit.h"
#include <sched.h>
#include <sys/ioctl.h>

#define NAMESPACE_FLAGS                                                                                                \
  (CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNET)

/* The seccomp filter selects the calls that the broker receives. */
BrokerConfig configure_broker(Message *message, int lock_fd) {
  BrokerConfig config;
  config.limits_tasks = read_long(message);
  config.intercepts_execve = read_long(message);
  configure_file_calls(message, lock_fd);
  configure_socket_broker(message);
  return config;
}

/* Returns the listener. */
int load_broker_filter(Message *filter) {
  return load_filter(filter, SECCOMP_FILTER_FLAG_NEW_LISTENER | WAIT_KILLABLE_RECV | RESTART_BEFORE_RECV);
}

/* Landlock scopes signals to the sandbox, so kill() succeeds only for its processes. The kernel rejects pid < 0. */
static long check_target_process(pid_t pid) { return pid <= 0 || kill(pid, 0) == 0 ? CONTINUE_SYSCALL : -errno; }

/* For calls whose first argument selects a process, a process group or a user, numbered from `process_kind`. */
static long check_priority_target(const Notification *call, int process_kind) {
  int kind = call->args[0];
  if (kind == process_kind) return check_target_process(call->args[1]);
  return kind == process_kind + 1 || kind == process_kind + 2 ? -EPERM : -EINVAL;
}

/*
 * Before Linux 7.4, a signal fails a call with a pending notification with EINTR unless its handler has SA_RESTART.
 * dash and BusyBox omit that flag, and abort the script when fork() or open() fails. Their SIGCHLD handler blocks all
 * signals and they wait in sigsuspend(), which never restarts, so adding the flag is safe.
 */
static long add_sigchld_restart(const Notification *call) {
  struct {
    uint64_t handler, flags, restorer, mask;
  } action;
  bool is_shell = read_job_memory(call, call->args[1], &action, sizeof action) == 0 && action.handler > 1 &&
                  (action.mask & 0x7fffffff) == 0x7fffffff;
  action.flags |= SA_RESTART;
  if (is_shell) write_process_memory(call->pid, call->args[1] + 8, &action.flags, sizeof action.flags);
  return CONTINUE_SYSCALL;
}

static long dispatch_call(const Notification *call) {
  if (call->nr == SYS_clone && call->args[0] & NAMESPACE_FLAGS) return refuse_call(call);
  switch (call->nr) {
#ifdef SYS_fork
  case SYS_fork:
  case SYS_vfork:
#endif
  case SYS_clone: return try_reserve_task() ? CONTINUE_SYSCALL : -EAGAIN;
  case SYS_rt_sigaction: return add_sigchld_restart(call);
  case SYS_prlimit64:
  case SYS_sched_setaffinity:
  case SYS_sched_setattr:
  case SYS_sched_setparam:
  case SYS_sched_setscheduler: return check_target_process(call->args[0]);
  case SYS_setpriority: return check_priority_target(call, PRIO_PROCESS);
  case SYS_ioprio_set: return check_priority_target(call, 1 /* IOPRIO_WHO_PROCESS */);
  case SYS_ioctl:
    return (unsigned)call->args[1] == TIOCGPTPEER ? emulate_open_peer(call) : emulate_interface_ioctl(call);
  case SYS_write:
  case SYS_writev:
  case SYS_sendto:
  case SYS_sendmsg:
  case SYS_sendmmsg:
  case SYS_recvfrom:
  case SYS_recvmsg:
  case SYS_recvmmsg:
  case SYS_getsockname:
  case SYS_getpeername:
  case SYS_getsockopt:
  case SYS_listen:
  case SYS_socket:
  case SYS_bind:
  case SYS_connect: return handle_socket_call(call);
  default: return emulate_file_call(call);
  }
}

void handle_notification(int listener_fd, const struct seccomp_notif *notification) {
  Notification call = {listener_fd, notification->id, (pid_t)notification->pid, notification->data.nr,
                       notification->data.args};
  send_result(&call, is_restarted_call(&call) ? CONTINUE_SYSCALL : dispatch_call(&call));
}

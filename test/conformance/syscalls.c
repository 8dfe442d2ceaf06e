/*
 * Makes the system call named by the last argument, with no effect on the host. Prints "ok" or the name of its errno.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static long make_syscall(const char *name) {
  if (!strcmp(name, "unshare")) return unshare(CLONE_NEWUSER);
  if (!strcmp(name, "clone")) {
    long child_pid = syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0);
    if (child_pid == 0) _exit(0);
    return child_pid;
  }
  if (!strcmp(name, "clone3")) return syscall(SYS_clone3, NULL, 0);
  if (!strcmp(name, "openat2")) return syscall(SYS_openat2, -1, "", NULL, 0);
  if (!strcmp(name, "open_tree")) return syscall(SYS_open_tree, -1, "", 0);
  if (!strcmp(name, "setns")) return setns(-1, 0);
  if (!strcmp(name, "name_to_handle_at")) return syscall(SYS_name_to_handle_at, -1, "", NULL, NULL, 0);
  if (!strcmp(name, "listener")) return syscall(SYS_seccomp, 1, 8 /* SECCOMP_FILTER_FLAG_NEW_LISTENER */, NULL);
  if (!strcmp(name, "process_vm_writev")) return syscall(SYS_process_vm_writev, getpid(), NULL, 0, NULL, 0, 0);
  if (!strcmp(name, "packet")) return socket(AF_PACKET, SOCK_RAW, 0);
  if (!strcmp(name, "netfilter")) return socket(AF_NETLINK, SOCK_RAW, 12);
  if (!strcmp(name, "tiocsti")) return ioctl(-1, TIOCSTI, "x");
  if (!strcmp(name, "tiocsti-high")) return syscall(SYS_ioctl, -1, TIOCSTI | 1L << 32, "x");
  if (!strcmp(name, "trace-parent")) return ptrace(PTRACE_SEIZE, getppid(), 0, 0);
  if (!strcmp(name, "trace-child")) {
    pid_t child_pid = fork();
    if (child_pid == 0) pause();
    long result = ptrace(PTRACE_SEIZE, child_pid, 0, 0);
    kill(child_pid, SIGKILL);
    return result;
  }
  return errno = EDOM, -1;
}

int main(int argc, char **argv) {
  puts(make_syscall(argv[argc - 1]) < 0 ? strerrorname_np(errno) : "ok");
  return 0;
}

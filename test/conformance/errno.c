/* Makes invalid system calls, or privileged ones if the last argument is "privileged". Prints the errno of each. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/capability.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timex.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define PRINT_SYSCALL(name, ...)                                                                                       \
  printf("%s(%s): %s\n", #name, #__VA_ARGS__, format_result(syscall(SYS_##name, __VA_ARGS__)))
#define CLOSED_FD 999
#define UNUSED_PID INT_MAX
#define UNMAPPED_ADDRESS 8L
#define NOBODY_UID 65534

static const char *format_result(long result) { return result < 0 ? strerrorname_np(errno) : "ok"; }

static void call_with_path(const char *label, int dir_fd, const char *path) {
  printf("# %s\n", label);
#ifdef SYS_chmod
  PRINT_SYSCALL(chmod, path, 0700);
  PRINT_SYSCALL(chown, path, -1, -1);
  PRINT_SYSCALL(lchown, path, -1, -1);
#endif
  PRINT_SYSCALL(fchmodat, dir_fd, path, 0700);
  PRINT_SYSCALL(fchownat, dir_fd, path, -1, -1, 0);
  PRINT_SYSCALL(fchownat, dir_fd, path, -1, -1, AT_EMPTY_PATH);
  PRINT_SYSCALL(fchownat, dir_fd, path, -1, -1, AT_REMOVEDIR);
  PRINT_SYSCALL(utimensat, dir_fd, path, NULL, 0);
  PRINT_SYSCALL(utimensat, dir_fd, path, NULL, AT_SYMLINK_NOFOLLOW);
  PRINT_SYSCALL(utimensat, dir_fd, path, NULL, AT_REMOVEDIR);
  PRINT_SYSCALL(utimensat, dir_fd, path, UNMAPPED_ADDRESS, 0);
  PRINT_SYSCALL(utimensat, dir_fd, path, (struct timespec[]){{0, -5}, {0, 0}}, 0);
  PRINT_SYSCALL(utimensat, dir_fd, path, (struct timespec[]){{0, UTIME_OMIT}, {0, UTIME_OMIT}}, 0);
  PRINT_SYSCALL(openat, dir_fd, path, O_RDONLY);
}

static void call_with_fd(const char *label, int fd) {
  printf("# %s\n", label);
  PRINT_SYSCALL(fchmod, fd, 0600);
  PRINT_SYSCALL(fchown, fd, -1, -1);
  PRINT_SYSCALL(utimensat, fd, NULL, NULL, 0);
}

static void call_file_syscalls(void) {
  static char too_long_path[PATH_MAX + 1], longest_path[PATH_MAX];
  memset(too_long_path, '/', PATH_MAX);
  memset(longest_path, '/', PATH_MAX - 1);
  longest_path[0] = '.', longest_path[PATH_MAX - 2] = 'f';
  char *page = mmap(NULL, 2 * getpagesize(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(page + getpagesize(), getpagesize(), PROT_NONE);
  memset(page, 'f', getpagesize());
  int file_fd = open("f", O_CREAT | O_RDWR, 0600);
  call_with_path("null path", AT_FDCWD, NULL);
  call_with_path("unmapped path", AT_FDCWD, (char *)UNMAPPED_ADDRESS);
  call_with_path("unterminated path", AT_FDCWD, page + getpagesize() - 1);
  call_with_path("empty path", AT_FDCWD, "");
  call_with_path("missing file", AT_FDCWD, "missing");
  call_with_path("path above PATH_MAX", AT_FDCWD, too_long_path);
  call_with_path("path at PATH_MAX", AT_FDCWD, longest_path);
  call_with_path("closed directory descriptor", CLOSED_FD, "f");
  call_with_path("negative directory descriptor", -1, "f");
  call_with_path("file as directory descriptor", file_fd, "f");
  call_with_fd("closed descriptor", CLOSED_FD);
  call_with_fd("AT_FDCWD as descriptor", AT_FDCWD);
  call_with_fd("O_PATH descriptor", open("f", O_PATH));
  call_with_fd("valid descriptor", file_fd);

  char shm_path[64];
  snprintf(shm_path, sizeof shm_path, "/dev/shm/cordon-errno-%d", getpid());
  PRINT_SYSCALL(openat, AT_FDCWD, shm_path, O_CREAT | O_EXCL | O_RDWR, 0600);
  PRINT_SYSCALL(linkat, AT_FDCWD, shm_path, AT_FDCWD, NULL, 0);
  PRINT_SYSCALL(linkat, AT_FDCWD, shm_path, AT_FDCWD, shm_path, 1);
  PRINT_SYSCALL(unlinkat, AT_FDCWD, shm_path, AT_REMOVEDIR);
  PRINT_SYSCALL(unlinkat, AT_FDCWD, shm_path, 1);
  PRINT_SYSCALL(unlinkat, AT_FDCWD, shm_path, 0);
}

static void call_with_socket(const char *label, int fd, const void *address, long address_length) {
  printf("# %s\n", label);
  PRINT_SYSCALL(bind, fd, address, address_length);
  PRINT_SYSCALL(connect, fd, address, address_length);
}

static void call_socket_syscalls(void) {
  int tcp_fd = socket(AF_INET, SOCK_STREAM, 0), unix_fd = socket(AF_UNIX, SOCK_STREAM, 0);
  struct sockaddr_in loopback_address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  struct sockaddr_un missing_address[2] = {{AF_UNIX, "missing/socket"}};
  call_with_socket("closed socket", CLOSED_FD, &loopback_address, sizeof loopback_address);
  call_with_socket("not a socket", open(".", O_RDONLY), &loopback_address, sizeof loopback_address);
  call_with_socket("unmapped address", tcp_fd, (void *)UNMAPPED_ADDRESS, sizeof loopback_address);
  call_with_socket("short address", tcp_fd, &loopback_address, 8);
  call_with_socket("negative size", tcp_fd, &loopback_address, -1);
  call_with_socket("Unix address for TCP", tcp_fd, missing_address, sizeof *missing_address);
  call_with_socket("TCP address for Unix", unix_fd, &loopback_address, sizeof loopback_address);
  call_with_socket("long Unix address", unix_fd, missing_address, sizeof *missing_address + 1);
  call_with_socket("missing Unix socket", unix_fd, missing_address, sizeof *missing_address);
  PRINT_SYSCALL(socket, AF_INET, SOCK_STREAM | 0x100, 0);
  PRINT_SYSCALL(socket, AF_UNIX, SOCK_STREAM | 0x100, 0);
}

static void call_with_pid(const char *label, int pid) {
  printf("# %s\n", label);
  PRINT_SYSCALL(prlimit64, pid, RLIMIT_CORE, NULL, &(struct rlimit){0});
  PRINT_SYSCALL(setpriority, PRIO_PROCESS, pid, 19);
  PRINT_SYSCALL(setpriority, 99, pid, 19);
  PRINT_SYSCALL(ioprio_set, 1, pid, 0);
  PRINT_SYSCALL(ioprio_set, 99, pid, 0);
  PRINT_SYSCALL(sched_setaffinity, pid, sizeof(long), &(long){1});
  PRINT_SYSCALL(sched_setparam, pid, &(struct sched_param){0});
  PRINT_SYSCALL(sched_setscheduler, pid, SCHED_OTHER, &(struct sched_param){0});
  PRINT_SYSCALL(sched_setattr, pid, (int[12]){48}, 0);
}

/* Returns 1 without making the calls if the process has any capability, so that none of them can succeed. */
static int call_privileged_syscalls(void) {
  struct __user_cap_data_struct capabilities[2];
  if (getuid() == 0 && setuid(NOBODY_UID)) perror("setuid");
  if (syscall(SYS_capget, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3, 0}, capabilities)) return 1;
  if (capabilities[0].permitted || capabilities[1].permitted) return 1;
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  PRINT_SYSCALL(clock_settime, CLOCK_REALTIME, &now);
  PRINT_SYSCALL(settimeofday, NULL, NULL);
  PRINT_SYSCALL(adjtimex, &(struct timex){.modes = ADJ_TICK});
  PRINT_SYSCALL(clock_adjtime, CLOCK_REALTIME, &(struct timex){.modes = ADJ_TICK});
  PRINT_SYSCALL(sethostname, NULL, -1);
  PRINT_SYSCALL(setdomainname, NULL, -1);
  PRINT_SYSCALL(reboot, 0, 0, 0, NULL);
  PRINT_SYSCALL(syslog, 99, NULL, 0);
  PRINT_SYSCALL(chroot, ".");
  PRINT_SYSCALL(pivot_root, ".", ".");
  PRINT_SYSCALL(fsopen, NULL, 0);
  PRINT_SYSCALL(fsmount, -1, 0, 0);
  PRINT_SYSCALL(fspick, -1, NULL, 0);
  PRINT_SYSCALL(move_mount, -1, NULL, -1, NULL, 0);
  return 0;
}

int main(int argc, char **argv) {
  if (!strcmp(argv[argc - 1], "privileged")) return call_privileged_syscalls();
  call_file_syscalls();
  call_socket_syscalls();
  call_with_pid("unused pid", UNUSED_PID);
  call_with_pid("negative pid", -2);
  return 0;
}

/* Receives, prepares and executes a command, and reports its exit. Shared by Linux and macOS. */
#include "command.h"
#include "checks.h"
#include "common.h"
#include "descriptors.h"
#include "messages.h"
#include <sys/ioctl.h>
#include <sys/stat.h>

#define FIRST_TEMPORARY_FD 16

extern char **environ;

/* Moves `fds` to 0, 1, 2... and closes all other descriptors. Returns the last one, which is the channel. */
int remap_fds(int *fds, int fd_count) {
  for (int i = 0; i < fd_count; i++)
    if ((fds[i] = fcntl(fds[i], F_DUPFD, FIRST_TEMPORARY_FD)) < 0) exit_with_errno("dup");
  for (int i = 0; i < fd_count; i++)
    if (dup2(fds[i], i) < 0) exit_with_errno("dup");
  if (fcntl(fd_count - 1, F_SETFD, FD_CLOEXEC)) exit_with_errno("dup");
  close_fds_from(fd_count);
  return fd_count - 1;
}

/* Runs a counted list of checks. Returns the description of the first that fails, or NULL. */
const char *find_failed_check(Message *message) {
  for (long remaining_count = read_long(message); remaining_count > 0; remaining_count--) {
    const char *check_name = read_string(message), *path = read_string(message);
    long value = read_long(message);
    const char *description = read_string(message);
    if (!passes_check(check_name, path, value)) return description;
  }
  return NULL;
}

void start_session(void) {
  setsid();
  if (isatty(0) && ioctl(0, TIOCSCTTY, 0)) exit_with_errno("cordon: terminal");
}

/* Sends "ready" and blocks until the command arrives on `channel`. `null_fd` is /dev/null. */
Command receive_command(int channel, int null_fd) {
  send_message(channel, "s", "ready");
  Command command;
  Message *message = &command.limits;
  if (!read_message(channel, message)) _exit(0);
  command.cwd = read_string(message);
  umask(read_long(message));
  command.argv = read_string_list(message);
  environ = read_string_list(message);
  bool no_input = read_long(message), merge_output = read_long(message);
  if (no_input && dup2(null_fd, 0) < 0) exit_with_errno("cordon: /dev/null");
  if (merge_output && dup2(1, 2) < 0) exit_with_errno("cordon: dup");
  return command;
}

static void set_limits(Message *limits, long (*map_process_limit)(long)) {
  while (has_next_field(limits)) {
    int resource = read_long(limits);
    struct rlimit limit;
    long new_limit = read_long(limits);
    if (resource == RLIMIT_NPROC && map_process_limit && (new_limit = map_process_limit(new_limit)) < 0) continue;
    if (getrlimit(resource, &limit)) exit_with_errno("cordon: limits");
    if ((rlim_t)new_limit < limit.rlim_max) limit.rlim_max = new_limit;
    limit.rlim_cur = limit.rlim_max;
    /* A write past the limit then fails with EFBIG instead of killing the job. */
    if (resource == RLIMIT_FSIZE) signal(SIGXFSZ, SIG_IGN);
    if (setrlimit(resource, &limit)) exit_with_errno("cordon: limits");
  }
}

/* `map_process_limit`, if not NULL, converts the process limit to the RLIMIT_NPROC value, or to -1 for none. */
void prepare_command(Command *command, int channel, long (*map_process_limit)(long)) {
  if (chdir(command->cwd)) send_message(channel, "ssn", "failed", "cwd", (long)errno), _exit(125);
  set_limits(&command->limits, map_process_limit);
  sigset_t empty_set;
  sigemptyset(&empty_set);
  sigprocmask(SIG_SETMASK, &empty_set, NULL);
}

void exec_command(const Command *command) {
  char **argv = command->argv;
  execvp(argv[0], argv);
  bool is_missing = errno == ENOENT || errno == ENOTDIR;
  dprintf(2, "cordon: %s: %s\n", argv[0], is_missing && !strchr(argv[0], '/') ? "command not found" : strerror(errno));
  _exit(is_missing ? 127 : 126);
}

long get_cpu_microseconds(const struct rusage *usage) {
  return (usage->ru_utime.tv_sec + usage->ru_stime.tv_sec) * 1000000L + usage->ru_utime.tv_usec +
         usage->ru_stime.tv_usec;
}

long get_peak_kilobytes(const struct rusage *usage) { return usage->ru_maxrss / MAXRSS_PER_KILOBYTE; }

/* Sends the wait `status` of the command's main process and the resource usage of all reaped children. */
void report_exit(int channel, int status, bool has_background_processes) {
  struct rusage usage;
  if (getrusage(RUSAGE_CHILDREN, &usage) == 0)
    send_message(channel, "snnnn", "exit", (long)status, get_cpu_microseconds(&usage), get_peak_kilobytes(&usage),
                 (long)has_background_processes);
}

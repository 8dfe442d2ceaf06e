/*
 * A supervisor runs one command in its own Seatbelt sandbox and exits after the command's last process. Init and the
 * supervisors stay outside that sandbox, where no job can signal or trace them.
 */
#include "../supervisor.h"
#include "../command.h"
#include "../common.h"
#include "../descriptors.h"
#include "../messages.h"
#include "../platform.h"
#include "entry.h"
#include "process-tags.h"
#include <limits.h>
#include <poll.h>
#include <sys/socket.h>

/* The exit of an orphan or of init raises no event, so both are polled. */
#define POLL_INTERVAL_MS 250

/* `options` is the argv of sandbox-exec. Standard error goes to the supervisor until the handshake completes. */
static _Noreturn void enter_sandbox(char **options, char *launcher_path, const char *tag, int channel,
                                    int handshake_fd) {
  if (fcntl(channel, F_SETFD, 0) || dup2(handshake_fd, HANDSHAKE_FD) < 0 || dup2(2, SAVED_STDERR_FD) < 0 ||
      dup2(HANDSHAKE_FD, 2) < 0)
    exit_with_errno("dup");
  close_fds_from(SAVED_STDERR_FD + 1);
  start_session();
  const char *terminal = isatty(0) ? ttyname(0) : "/dev/null";
  if (!terminal) exit_with_errno("terminal");

  char tag_option[128], terminal_option[PATH_MAX];
  snprintf(tag_option, sizeof tag_option, "-DMARK=%s", tag);
  snprintf(terminal_option, sizeof terminal_option, "-DTERMINAL=%s", terminal);
  char *trailing_arguments[] = {tag_option, terminal_option, "--", launcher_path, "enter", NULL};
  size_t option_count = 0;
  while (options[option_count]) option_count++;
  char **argv = realloc(options, option_count * sizeof *argv + sizeof trailing_arguments);
  if (!argv) exit_with_errno("realloc");
  memcpy(argv + option_count, trailing_arguments, sizeof trailing_arguments);
  execve(argv[0], argv, (char *[]){NULL});
  exit_with_errno(argv[0]);
}

/* Tagged processes get killed, so the tag must match neither an unconfined process nor another command. */
static bool is_tag_unique(pid_t job_pid) {
  return has_process_tag(job_pid, getpid()) && !has_process_tag(getpid(), getpid()) &&
         !has_process_tag(job_pid, getppid());
}

/* Sends `checks` to the job. Returns the description of the failure, or NULL if the job is confined. */
static const char *verify_confinement(pid_t job_pid, int handshake_fd, Message *checks) {
  static char error_text[1024];
  uint32_t size_bytes = checks->end - checks->next;
  bool was_sent = write(handshake_fd, &size_bytes, sizeof size_bytes) > 0 &&
                  write(handshake_fd, checks->next, size_bytes) == (ssize_t)size_bytes;
  /* A NUL byte means that all checks passed. Any other output is an error message. */
  size_t length = 0;
  for (char byte; read(handshake_fd, &byte, 1) == 1;) {
    if (!byte) return was_sent && is_tag_unique(job_pid) ? NULL : "the process tag does not identify the job uniquely";
    if (length < sizeof error_text - 1) error_text[length++] = byte;
  }
  return length ? error_text : "sandbox-exec exited before starting the launcher";
}

/* Moves `fd` above the descriptor numbers that the job inherits. */
static int move_fd_above_reserved(int fd) {
  int moved_fd = fcntl(fd, F_DUPFD_CLOEXEC, SAVED_STDERR_FD + 1);
  if (moved_fd < 0 || close(fd)) exit_with_errno("dup");
  return moved_fd;
}

/* Returns after the job has executed its command or exited. */
static pid_t start_job(Message *message, int channel) {
  char **options = read_string_list(message), *launcher_path = read_string(message);
  const char *tag = get_process_tag(getpid());
  int fd_pair[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, fd_pair)) exit_with_errno("socketpair");
  int handshake_fd = move_fd_above_reserved(fd_pair[0]), child_handshake_fd = move_fd_above_reserved(fd_pair[1]);
  pid_t job_pid = fork();
  if (job_pid == 0) enter_sandbox(options, launcher_path, tag, channel, child_handshake_fd);
  if (job_pid < 0) send_message(channel, "ssn", "failed", "fork", (long)errno), _exit(125);
  close(child_handshake_fd);
  const char *failure = verify_confinement(job_pid, handshake_fd, message);
  if (failure) kill(job_pid, SIGKILL), send_message(channel, "ss", "unconfined", failure), _exit(125);
  send_message(handshake_fd, "nn", (long)channel, (long)count_user_processes());
  for (char byte; read(handshake_fd, &byte, 1) > 0;) continue;
  close(handshake_fd);
  return job_pid;
}

void run_supervisor(Message *message, int *fds, int fd_count) {
  int channel = remap_fds(fds, fd_count);
  pid_t init_pid = getppid();
  signal(SIGCHLD, SIG_DFL);
  pid_t job_pid = start_job(message, channel);
  struct pollfd poll_fds[] = {{open_signal_fd(), POLLIN, 0}, {channel, POLLIN, 0}};
  for (int fd = 0; fd < channel; fd++) close(fd);

  for (bool is_running = true; getppid() == init_pid;) {
    int status;
    bool has_exited = is_running && waitpid(job_pid, &status, WNOHANG) == job_pid;
    is_running = is_running && !has_exited;
    bool has_processes = is_running || visit_command_processes(getpid(), NULL);
    if (has_exited) report_exit(channel, status, has_processes);
    if (!has_processes) _exit(0);

    if (poll(poll_fds, 2, POLL_INTERVAL_MS) <= 0) continue;
    if (poll_fds[0].revents) consume_signal(poll_fds[0].fd);
    if (!poll_fds[1].revents) continue;
    Message request;
    if (!read_message(channel, &request)) break;
    /* After the process group empties, its id can be reused by an unrelated group. */
    if (streq(read_string(&request), "signal") && is_running) kill(-job_pid, read_long(&request));
    free(request.start);
  }
  while (kill_command_processes(getpid())) waitpid(job_pid, NULL, WNOHANG);
  _exit(0);
}

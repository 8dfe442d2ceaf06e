/* The program that sandbox-exec starts. Verifies the profile from inside, then executes the command. */
#include "entry.h"
#include "../command.h"
#include "../common.h"
#include "../messages.h"

static long existing_process_count;

/* RLIMIT_NPROC counts all of the user's processes, so the running ones are added to `requested_limit`. */
static long add_existing_processes(long requested_limit) { return requested_limit + existing_process_count; }

void run_entry(void) {
  Message checks, acknowledgement;
  if (!read_message(HANDSHAKE_FD, &checks)) _exit(125);
  const char *failure = find_failed_check(&checks);
  if (failure) dprintf(HANDSHAKE_FD, "%s", failure), _exit(125);
  /* Waits for an acknowledgement: a supervisor that died before this process was tagged could not have killed it. */
  if (write(HANDSHAKE_FD, "", 1) != 1 || !read_message(HANDSHAKE_FD, &acknowledgement)) _exit(125);
  int channel = read_long(&acknowledgement);
  existing_process_count = read_long(&acknowledgement);
  if (dup2(SAVED_STDERR_FD, 2) < 0 || close(SAVED_STDERR_FD)) exit_with_errno("cordon: dup");
  if (fcntl(HANDSHAKE_FD, F_SETFD, FD_CLOEXEC) || fcntl(channel, F_SETFD, FD_CLOEXEC)) exit_with_errno("cordon: fcntl");
  Command command = receive_command(channel, open("/dev/null", O_RDONLY | O_CLOEXEC));
  prepare_command(&command, channel, add_existing_processes);
  exec_command(&command);
}

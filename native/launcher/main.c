/* The launcher's entry points. `start` and `mount` run on the host, and read one message from standard input. */
#include "common.h"
#include "descriptors.h"
#include "init.h"
#include "messages.h"
#include "roles.h"
#include "user.h"

/* Executes the backend's program as the sandbox user, with an empty environment and only the listed descriptors. */
static _Noreturn void exec_backend(Message *message) {
  User user = read_user(message);
  close_fds_from(read_long(message));
  char **argv = read_string_list(message);
  switch_user(user);
  if (chdir("/")) exit_with_errno("chdir");
  execve(argv[0], argv, (char *[]){NULL});
  exit_with_errno(argv[0]);
}

int main(int argc, char **argv) {
  const char *role = argc == 2 ? argv[1] : "";
  if (streq(role, "init")) run_init(0);
  if (!streq(role, "start")) return run_platform_role(role);
  Message message = read_stdin_message();
  exec_backend(&message);
}

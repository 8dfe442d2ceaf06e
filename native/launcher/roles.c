/* The entry points that exist only on Linux. */
#include "roles.h"
#include "common.h"
#include "messages.h"
#include "mounts.h"
#include "reaper.h"
#include <sched.h>

/* Creates a user namespace, and blocks until the daemon has written its id maps and opened it. */
static int create_user_namespace(void) {
  if (unshare(CLONE_NEWUSER)) exit_with_errno("user namespace");
  send_message(0, "s", "ready");
  char byte;
  return read(0, &byte, 1);
}

int run_platform_role(const char *role) {
  if (streq(role, "reaper")) run_reaper();
  if (streq(role, "userns")) return create_user_namespace();
  errno = EINVAL;
  if (!streq(role, "mount")) exit_with_errno("cordon-launcher: role argument");
  Message message = read_stdin_message();
  return run_mount_steps(&message);
}

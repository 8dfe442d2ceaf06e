/* The entry point that exists only on macOS. */
#include "../roles.h"
#include "../common.h"
#include "entry.h"

int run_platform_role(const char *role) {
  if (streq(role, "enter")) run_entry();
  errno = EINVAL;
  exit_with_errno("cordon-launcher: role argument");
}

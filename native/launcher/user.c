/* Switches to the sandbox's host user. */
#include "user.h"
#include "common.h"
#include "messages.h"
#include <grp.h>
#include <limits.h>

/* Reads a uid, a gid and a counted list of groups. Calls setgroups() immediately unless the uid is negative. */
User read_user(Message *message) {
  User user;
  user.uid = read_long(message);
  user.gid = read_long(message);
  static gid_t groups[NGROUPS_MAX];
  long group_count = read_count(message);
  errno = EINVAL;
  if (group_count > NGROUPS_MAX) exit_with_errno("group count above NGROUPS_MAX");
  for (long index = 0; index < group_count; index++) groups[index] = read_long(message);
  if (user.uid >= 0 && setgroups(group_count, groups)) exit_with_errno("setgroups");
  return user;
}

void switch_user(User user) {
  if (user.uid < 0) return;
  if (setregid(user.gid, user.gid) || setreuid(user.uid, user.uid)) exit_with_errno("setregid or setreuid");
}

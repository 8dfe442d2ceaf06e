/* Verifies from inside the sandbox that each confinement layer is active. */
#include "checks.h"
#include "common.h"
#include <linux/capability.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

static bool is_unprivileged(void) {
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  struct __user_cap_data_struct capability_sets[2];
  return syscall(SYS_capget, &header, capability_sets) == 0 && !capability_sets[0].permitted &&
         !capability_sets[1].permitted && prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1;
}

bool passes_check(const char *check_name, const char *path, long value) {
  struct stat file_status;
  struct statvfs mount_status;
  if (streq(check_name, "namespaceDiffers")) return stat(path, &file_status) == 0 && file_status.st_ino != (ino_t)value;
  /* Landlock does not restrict access(), so use open(). */
  if (streq(check_name, "openDenied")) return open(path, O_RDONLY | O_CLOEXEC) < 0;
  if (streq(check_name, "signalDenied")) return kill(value, 0) < 0 && errno == EPERM;
  if (streq(check_name, "readonly")) return statvfs(path, &mount_status) == 0 && mount_status.f_flag & ST_RDONLY;
  if (streq(check_name, "unprivileged")) return is_unprivileged();
  /* Without a filter, the first call succeeds and the second gets EBADF. They test the allow list and the deny list. */
  if (streq(check_name, "filtered"))
    return syscall(SYS_get_robust_list, 0, &(void *){0}, &(size_t){0}) < 0 && ioctl(-1, TIOCSTI, "") < 0 &&
           errno == EPERM;
  return false;
}

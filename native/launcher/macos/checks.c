/* Verifies from inside the sandbox that the Seatbelt profile is active. */
#include "../checks.h"
#include "../common.h"
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/sysctl.h>

extern int sandbox_init(const char *profile, uint64_t flags, char **error);

/* Connecting a datagram socket sends nothing. */
static bool is_offline(void) {
  struct sockaddr_in discard_address = {
      .sin_family = AF_INET, .sin_port = htons(9), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  int socket_fd = socket(AF_INET, SOCK_DGRAM, 0);
  bool is_denied =
      (socket_fd < 0 || connect(socket_fd, (struct sockaddr *)&discard_address, sizeof discard_address) < 0) &&
      errno == EPERM;
  close(socket_fd);
  return is_denied;
}

static bool can_read_environment(pid_t pid) {
  char text[4096];
  size_t size_bytes = sizeof text;
  return sysctl((int[]){CTL_KERN, KERN_PROCARGS2, pid}, 3, text, &size_bytes, NULL, 0) == 0;
}

bool passes_check(const char *check_name, const char *path, long value) {
  char *error;
  if (streq(check_name, "openDenied")) return open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC) < 0;
  if (streq(check_name, "readonly")) return access(path, W_OK) < 0;
  if (streq(check_name, "signalDenied")) return kill(value, 0) < 0 && errno == EPERM;
  if (streq(check_name, "environmentDenied")) return !can_read_environment(value);
  if (streq(check_name, "offline")) return is_offline();
  /* A second profile would let a process remove its tag. */
  if (streq(check_name, "profileLocked"))
    return sandbox_init("(version 1) (allow default) (deny mach-lookup)", 0, &error) != 0;
  return false;
}

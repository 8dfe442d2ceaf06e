/* Helpers that every module may use. */
#include "common.h"

void exit_with_errno(const char *context) {
  dprintf(2, "%s: %s\n", context, strerror(errno));
  _exit(125);
}

bool streq(const char *a, const char *b) { return strcmp(a, b) == 0; }

void consume_signal(int signal_fd) {
  char signalfd_siginfo[128];
  if (read(signal_fd, signalfd_siginfo, sizeof signalfd_siginfo) < 0)
    exit_with_errno("read from the signal descriptor");
}

#pragma once
#include "common.h"
#include "messages.h"
#include <linux/seccomp.h>

typedef struct {
  bool limits_tasks; /* true without a user namespace, where RLIMIT_NPROC counts host processes too */
  bool intercepts_execve;
} BrokerConfig;

BrokerConfig configure_broker(Message *message, int lock_fd);
int load_broker_filter(Message *filter);
void handle_notification(int listener_fd, const struct seccomp_notif *notification);

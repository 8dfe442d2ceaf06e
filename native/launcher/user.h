#pragma once
#include "common.h"
#include "messages.h"

/* The host user that a sandbox runs as. A negative uid means the daemon's user. */
typedef struct {
  long uid, gid;
} User;

User read_user(Message *message);
void switch_user(User user);

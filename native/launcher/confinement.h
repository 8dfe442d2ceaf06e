#pragma once
#include "common.h"
#include "messages.h"

/* Seccomp flags. Together they keep a signal from failing an observed call with EINTR. */
#define WAIT_KILLABLE_RECV (1UL << 5)  /* Linux 5.19 */
#define RESTART_BEFORE_RECV (1UL << 6) /* Linux 7.4 */

int load_filter(Message *message, unsigned long flags);
int create_ruleset(Message *message, int terminal_fd);
void enforce_ruleset(int ruleset_fd);
void apply_confinement(Message *message);

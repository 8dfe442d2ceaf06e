#pragma once
#include "common.h"
#include "messages.h"

bool kill_orphans(void);
void kill_descendants(void);
void prepare_init(void);
int open_signal_fd(void);
long handle_platform_request(const char *request, Message *message, int *fds, int fd_count);

#pragma once
#include "common.h"
#include "messages.h"

_Noreturn void run_supervisor(Message *message, int *fds, int fd_count);

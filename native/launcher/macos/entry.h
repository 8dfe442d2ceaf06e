#pragma once
#include "../common.h"

/* The job's socket to its supervisor, and its real standard error, until the handshake completes. */
#define HANDSHAKE_FD MAX_FDS
#define SAVED_STDERR_FD (MAX_FDS + 1)

_Noreturn void run_entry(void);

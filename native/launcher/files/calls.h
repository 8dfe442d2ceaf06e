/* Maps each intercepted file system call to the function that emulates it. */
#pragma once
#include "../messages.h"
#include "../notification.h"

void configure_file_calls(Message *message, int lock_fd);

/* Runs deferred calls, FIFO opens and sweeps. Returns the delay in milliseconds until the next poll, or -1. */
int poll_file_calls(void);

typedef long CallHandler(const Notification *call);

/* Runs `attempt`, and again at each poll while it returns DEFER_SYSCALL. */
long run_deferrable_call(const Notification *call, CallHandler *attempt);

/* Returns the call's result, a negative errno, CONTINUE_SYSCALL or RESPONSE_SENT. */
long emulate_file_call(const Notification *call);

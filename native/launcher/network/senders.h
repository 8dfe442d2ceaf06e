/* Rewrites the source address of a received datagram to the address that its sender passed to bind(). */
#pragma once
#include "state.h"

/* Handles recvfrom(), recvmsg() and recvmmsg(). Returns CONTINUE_SYSCALL or RESPONSE_SENT. */
long trace_receive(const Notification *call, const SocketState *state);

/*
 * The pseudo-terminals that a job creates in the host's /dev/pts. The host reuses a terminal's name once its master is
 * closed, so the broker keeps an O_PATH descriptor of each one, and never operates on it by name.
 */
#pragma once
#include "resolver.h"

/* Whether the target is /dev/ptmx. */
bool is_terminal_multiplexer(const Target *target);

/* Opens a new master, and records its terminal. Returns a descriptor or a negative errno. */
long create_terminal(const Target *multiplexer, int flags);

/* Returns a borrowed O_PATH descriptor if the target is a terminal that the job created, and otherwise -1. */
int find_terminal(const Target *target);

/* ioctl(TIOCGPTPEER), which the job's own Landlock ruleset would deny. */
long emulate_open_peer(const Notification *call);

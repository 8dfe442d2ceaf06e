/*
 * Emulates bind mounts for a sandbox that shares the host's root directory. A job's calls at or beneath a redirect's
 * path operate on its target, and the innermost redirect applies. A redirect grants no access to its target.
 */
#pragma once
#include "../messages.h"

/* Reads a counted list of (path, target) pairs. Each is absolute, normalized and not "/", and has no symlink. */
void configure_redirects(Message *message);

bool has_redirects(void);

/* Both convert a normalized path in a buffer of PATH_MAX bytes. They return false if the result would not fit. */
bool convert_to_host_path(char *path);
bool convert_to_job_path(char *path);

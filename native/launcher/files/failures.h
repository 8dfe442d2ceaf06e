/*
 * Records the calls that may explain a job's failure. The records stay in a bounded buffer, and are sent to the daemon
 * only if the command fails. They enforce nothing.
 */
#pragma once
#include "resolver.h"

/* Records `path` unless it is relative or in a grant. `operation` must be a string literal. */
void record_lookup(const char *operation, const char *path);

/* Records the program `target`, which `path` names, if it is inaccessible or 32-bit. Records a script's interpreter. */
void record_execution(const char *path, const Target *target);

/* Records a call in the `reported` list of seccomp.yaml. Returns -EPERM. */
long refuse_call(const Notification *call);

/* Sends the records, oldest first. */
void report_failure_records(void);

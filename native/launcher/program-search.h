/*
 * execvp() costs a round trip to the broker for each directory of PATH that lacks the program, so the supervisor skips
 * those directories for the command. The result is only a hint: the broker checks the execve() like any other.
 */
#pragma once
#include "common.h"
#include <limits.h>
#include <stdatomic.h>

/* In memory that the supervisor shares with its child. */
typedef struct {
  char name[NAME_MAX + 1], search_path[PATH_MAX], result_path[PATH_MAX];
  atomic_bool has_result;
} ProgramSearch;

/* Runs in the child. Does nothing if `name` has a slash, or if `name` or $PATH is too long. */
void request_program_search(ProgramSearch *search, const char *name);

/* Runs in the supervisor. The result is the first path that is not known to be missing. */
void run_program_search(ProgramSearch *search);

/* The broker's queries and reports to the daemon. docs/launcher.md lists their fields. */
#pragma once
#include "../messages.h"
#include "../notification.h"

/* A verdict is a negative errno, or one of these. */
typedef enum {
  VERDICT_ALLOW = 0, /* The broker executes the call. */
  VERDICT_FILE,      /* The call applies to `Response.fd` instead of the named file. */
  VERDICT_COPY,      /* A rename or a link is performed as a copy, which is checked separately. */
  VERDICT_DONE,      /* The daemon has performed the operation. */
} Verdict;

typedef struct {
  const char *operation, *path;
  const char *argument; /* The second path of a rename or a link, or the text of a symlink. May be NULL. */
  long flags, mode;
} Query;

typedef struct {
  int fd;
  Message fields; /* Valid until the next query. */
} Response;

void connect_daemon(int channel_fd, int response_fd);

/* Sends `query` and waits for the verdict. Attaches `content_fd` unless it is negative. `call` may be NULL. */
long query_daemon(const Notification *call, Query query, int content_fd, Response *response);

/* Reports a call from which the daemon may derive a denial. `state` is the file type at `path`, or its absence. */
void report_operation(const char *operation, long flags, const char *state, const char *path);

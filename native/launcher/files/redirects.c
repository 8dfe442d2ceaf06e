#include "redirects.h"

enum { JOB_PATH, HOST_PATH };

typedef struct {
  const char *paths[2];
  size_t lengths[2];
} Redirect;

static Redirect *redirects;
static long redirect_count;

void configure_redirects(Message *message) {
  redirect_count = read_count(message);
  free(redirects);
  if (!(redirects = calloc(redirect_count + 1, sizeof *redirects))) exit_with_errno("calloc");
  for (Redirect *redirect = redirects; redirect < redirects + redirect_count; redirect++) {
    for (int side = JOB_PATH; side <= HOST_PATH; side++) {
      if (!(redirect->paths[side] = strdup(read_string(message)))) exit_with_errno("strdup");
      redirect->lengths[side] = strlen(redirect->paths[side]);
    }
  }
}

bool has_redirects(void) { return redirect_count > 0; }

static bool replace_prefix(char *path, int from_side, int to_side) {
  if (!has_redirects()) return true;
  const Redirect *match = NULL;
  size_t path_length = strlen(path);
  for (long index = 0; index < redirect_count; index++) {
    const Redirect *redirect = &redirects[index];
    size_t length = redirect->lengths[from_side];
    if (length > path_length || (match && length <= match->lengths[from_side])) continue;
    if ((!path[length] || path[length] == '/') && !memcmp(path, redirect->paths[from_side], length)) match = redirect;
  }
  if (!match) return true;
  size_t suffix_length = path_length - match->lengths[from_side];
  if (match->lengths[to_side] + suffix_length >= PATH_MAX) return false;
  memmove(path + match->lengths[to_side], path + match->lengths[from_side], suffix_length + 1);
  memcpy(path, match->paths[to_side], match->lengths[to_side]);
  return true;
}

bool convert_to_host_path(char *path) { return replace_prefix(path, JOB_PATH, HOST_PATH); }

bool convert_to_job_path(char *path) { return replace_prefix(path, HOST_PATH, JOB_PATH); }

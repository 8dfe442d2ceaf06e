#include "stores.h"
#include "daemon.h"
#include "zones.h"

#define MAX_CACHE_MISSES 16
/* The host can add to its caches while a job runs. */
#define MISS_LIFETIME_MS 1000

/* A directory beneath which the daemon has nothing to import. */
typedef struct {
  char *path;
  long expiry_ms;
} CacheMiss;

static CacheMiss cache_misses[MAX_CACHE_MISSES];
static unsigned next_miss_index;

static long request_import(const char *path, const char *selection) {
  long now_ms = get_monotonic_ms();
  for (const CacheMiss *miss = cache_misses; miss < cache_misses + MAX_CACHE_MISSES; miss++)
    if (miss->expiry_ms > now_ms && is_within(path, miss->path)) return VERDICT_ALLOW;
  Response response;
  long verdict = query_daemon(NULL, (Query){.operation = "import", .path = path, .argument = selection}, -1, &response);
  if (verdict != VERDICT_ALLOW || !has_next_field(&response.fields)) return verdict;
  CacheMiss *miss = &cache_misses[next_miss_index++ % MAX_CACHE_MISSES];
  free(miss->path);
  *miss = (CacheMiss){strdup(read_string(&response.fields)), now_ms + MISS_LIFETIME_MS};
  if (!miss->path) exit_with_errno("strdup");
  return verdict;
}

bool import_target(const Target *target) {
  const char *relative_path = find_cache_relative_path(target->path);
  if (!relative_path) return false;
  if (!target->exists || target->is_parent_missing) return request_import(target->path, "absent") == VERDICT_DONE;
  return S_ISREG(target->status.st_mode) && has_index_name(relative_path) &&
         request_import(target->path, "index") == VERDICT_DONE;
}

void import_children(const Target *directory, bool is_recursive) {
  if (directory->exists && S_ISDIR(directory->status.st_mode) && find_cache_relative_path(directory->path))
    request_import(directory->path, is_recursive ? "descendants" : "children");
}

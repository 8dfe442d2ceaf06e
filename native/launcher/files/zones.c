#include "zones.h"
#include "daemon.h"
#include "resolver.h"
#include <strings.h>
#include <time.h>

#define ZONE_CACHE_SIZE 512
/* The host can change a zone's inputs, such as core.hooksPath, while a job runs. */
#define ZONE_LIFETIME_MS 200
#define MAX_INSPECTED_BYTES (64 << 10)
#define MARKER_KEY_COUNT (1 << 16)

/* Matches a name that equals `prefix`, or with a `suffix`, one that starts and ends with them. Case is ignored. */
typedef struct {
  char *prefix;
  const char *suffix;
  size_t prefix_length, suffix_length;
  Access access;
} Trigger;

/* A name can match a trigger only if its key, with `mask` applied, equals `key`. See get_name_key(). */
typedef struct {
  uint64_t key, mask;
} TriggerFilter;

typedef struct {
  Trigger *items;
  TriggerFilter *filters; /* One for each item, in a separate array for cache locality */
  long count;
} Triggers;

typedef struct {
  char *path;
  long expiry_ms;
  Inspection inspection;
  Triggers triggers;
} Zone;

typedef enum {
  ROOT_WRITABLE = 1,
  ROOT_GUARDED = 2,
  ROOT_REFUSES_WRITES = 4,
  ROOT_SYSTEM = 8,
  ROOT_STORE = 16,
  ROOT_HOST_CACHE = 32,
  ROOT_SCRATCH_HOME = 64,
} RootFlag;

typedef struct {
  const char *path;
  size_t length;
  long flags;
} Root;

static Root *roots;
static bool has_host_caches;
static long root_count, min_inspected_bytes, max_inspected_bytes;
static Triggers hidden_names, inspected_names, index_names, quarantined_names;
static char **markers, **copy_suffixes, **quarantined_directories, *quarantined_message;
static bool is_copy_suffix_end[256];
static uint8_t marker_keys[MARKER_KEY_COUNT / 8];
static Zone zone_cache[ZONE_CACHE_SIZE];

long get_monotonic_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Packs the first 4 bytes of `start` and the last 4 of `end`. `mask` gets the bits in use, without each case bit. */
static TriggerFilter get_name_key(const char *start, size_t start_length, const char *end, size_t end_length) {
  TriggerFilter filter = {0, 0};
  for (size_t index = 0; index < 8; index++) {
    if (index < 4 ? index >= start_length : index - 4 >= end_length) continue;
    filter.key |= (uint64_t)((index < 4 ? start[index] : end[end_length + 3 - index]) & 0xdf) << 8 * index;
    filter.mask |= 0xdfULL << 8 * index;
  }
  return filter;
}

/* Each trigger is an access mask digit, then "name", "prefix/suffix", or an empty string for any non-ASCII name. */
static Triggers read_triggers(Message *message) {
  Triggers triggers = {.count = read_count(message)};
  triggers.items = calloc(triggers.count + 1, sizeof(Trigger));
  triggers.filters = calloc(triggers.count + 1, sizeof(TriggerFilter));
  if (!triggers.items || !triggers.filters) exit_with_errno("calloc");
  for (Trigger *trigger = triggers.items; trigger < triggers.items + triggers.count; trigger++) {
    const char *text = read_string(message);
    if (!(trigger->prefix = strdup(text + (*text != 0)))) exit_with_errno("strdup");
    trigger->access = *text & (ACCESS_READ | ACCESS_WRITE);
    trigger->prefix_length = strcspn(trigger->prefix, "/");
    if (trigger->prefix[trigger->prefix_length]) {
      trigger->suffix = trigger->prefix + trigger->prefix_length + 1;
      trigger->suffix_length = strlen(trigger->suffix);
    }
    triggers.filters[trigger - triggers.items] =
        get_name_key(trigger->prefix, trigger->prefix_length, trigger->suffix, trigger->suffix_length);
  }
  return triggers;
}

static void free_triggers(Triggers *triggers) {
  for (long index = 0; index < triggers->count; index++) free(triggers->items[index].prefix);
  free(triggers->items);
  free(triggers->filters);
  *triggers = (Triggers){0};
}

/* Bit 5 is the case bit of an ASCII letter. Ignoring it in other bytes only adds matches. */
static bool equals_ignoring_case(const char *a, const char *b, size_t length) {
  for (size_t index = 0; index < length; index++)
    if ((a[index] ^ b[index]) & ~0x20) return false;
  return true;
}

static bool is_ascii(const char *name, size_t length) {
  for (size_t index = 0; index < length; index++)
    if (name[index] & 0x80) return false;
  return true;
}

static bool matches_name(const Triggers *triggers, const char *name, size_t length, Access access) {
  uint64_t key = get_name_key(name, length, name, length).key;
  for (long index = 0; index < triggers->count; index++) {
    if ((key & triggers->filters[index].mask) != triggers->filters[index].key) continue;
    const Trigger *trigger = &triggers->items[index];
    size_t fixed_length = trigger->prefix_length + trigger->suffix_length;
    if (!*trigger->prefix && trigger->access & access && !is_ascii(name, length)) return true;
    if (trigger->access & access && (trigger->suffix ? length >= fixed_length : length == fixed_length) &&
        equals_ignoring_case(name, trigger->prefix, trigger->prefix_length) &&
        (!trigger->suffix ||
         equals_ignoring_case(name + length - trigger->suffix_length, trigger->suffix, trigger->suffix_length)))
      return true;
  }
  return false;
}

/* Returns the length of the copy suffix or the number, such as ".1" or ".~1", that ends `name`, or 0. */
static size_t get_suffix_length(const char *name, size_t length) {
  size_t start = length;
  while (start > 0 && name[start - 1] >= '0' && name[start - 1] <= '9') start--;
  if (start < length) {
    if (start > 0 && name[start - 1] == '~') start--;
    return start > 1 && name[start - 1] == '.' ? length - start + 1 : 0;
  }
  if (length == 0 || !is_copy_suffix_end[(uint8_t)name[length - 1] | 0x20]) return 0;
  for (char **suffix = copy_suffixes; *suffix; suffix++) {
    size_t suffix_length = strlen(*suffix);
    if (suffix_length < length && !strncasecmp(name + length - suffix_length, *suffix, suffix_length))
      return suffix_length;
  }
  return 0;
}

/* An editor's copy of a file, such as ".NAME.swp", matches if a read of that file does. */
static bool matches_trigger(const Triggers *triggers, const char *name, size_t length, Access access) {
  if (matches_name(triggers, name, length, access)) return true;
  for (size_t suffix_length; triggers->count > 0 && (suffix_length = get_suffix_length(name, length));) {
    length -= suffix_length;
    if (matches_name(triggers, name, length, ACCESS_READ)) return true;
    if ((*name == '.' || *name == '#') && matches_name(triggers, name + 1, length - 1, ACCESS_READ)) return true;
  }
  return false;
}

static unsigned get_marker_key(const char *text) {
  uint32_t prefix;
  memcpy(&prefix, text, sizeof prefix);
  return (prefix * 2654435761U) >> 16;
}

void configure_zones(Message *message) {
  root_count = read_count(message);
  if (!(roots = calloc(root_count + 1, sizeof *roots))) exit_with_errno("calloc");
  for (long index = 0; index < root_count; index++) {
    roots[index].path = read_string(message);
    roots[index].length = strlen(roots[index].path);
    roots[index].flags = read_long(message);
    if (roots[index].flags & ROOT_HOST_CACHE) has_host_caches = true;
  }
  hidden_names = read_triggers(message);
  inspected_names = read_triggers(message);
  index_names = read_triggers(message);
  min_inspected_bytes = read_long(message);
  max_inspected_bytes = read_long(message);
  markers = read_string_list(message);
  for (char **marker = markers; *marker; marker++) {
    errno = EBADMSG;
    if (strlen(*marker) < sizeof(uint32_t)) exit_with_errno("content marker shorter than 4 bytes");
    unsigned key = get_marker_key(*marker);
    marker_keys[key / 8] |= 1 << key % 8;
  }
  copy_suffixes = read_string_list(message);
  for (char **suffix = copy_suffixes; *suffix; suffix++)
    if (**suffix) is_copy_suffix_end[(uint8_t)strchr(*suffix, 0)[-1] | 0x20] = true;
}

void add_terminal_root(int fd) {
  static char path[32];
  if (isatty(fd) && readlink(get_fd_path(fd).text, path, sizeof path - 1) > 0)
    roots[root_count++] = (Root){path, strlen(path), 0};
}

void clear_zone_cache(void) {
  for (Zone *zone = zone_cache; zone < zone_cache + ZONE_CACHE_SIZE; zone++)
    if (zone->expiry_ms) zone->expiry_ms = 0;
}

void update_quarantined_files(Message *message) {
  free_triggers(&quarantined_names);
  free(quarantined_directories);
  free(quarantined_message);
  quarantined_message = message->start;
  quarantined_names = read_triggers(message);
  quarantined_directories = read_string_list(message);
  clear_zone_cache();
}

/* The zone of the first `length` bytes of `path`. It is valid until the next call. */
static const Zone *get_zone(const char *path, size_t length) {
  uint32_t hash = 0;
  for (size_t index = 0; index < length; index++) hash = hash * 31 + (uint8_t)path[index];
  Zone *zone = &zone_cache[hash % ZONE_CACHE_SIZE];
  long now_ms = get_monotonic_ms();
  if (zone->expiry_ms > now_ms && !strncmp(zone->path, path, length) && !zone->path[length]) return zone;

  free(zone->path);
  free_triggers(&zone->triggers);
  *zone = (Zone){.path = strndup(path, length)};
  if (!zone->path) exit_with_errno("strndup");
  Response response;
  if (query_daemon(NULL, (Query){.operation = "zone", .path = zone->path}, -1, &response) < 0) return NULL;
  zone->inspection = read_long(&response.fields);
  zone->triggers = read_triggers(&response.fields);
  zone->expiry_ms = now_ms + ZONE_LIFETIME_MS;
  return zone;
}

static const Root *find_root(const char *path) {
  const Root *innermost_root = NULL;
  size_t length = strlen(path);
  for (long index = 0; index < root_count; index++) {
    const Root *root = &roots[index];
    if (root->length > length || (innermost_root && root->length <= innermost_root->length)) continue;
    if (path[root->length - 1] == root->path[root->length - 1] && is_within(path, root->path)) innermost_root = root;
  }
  return innermost_root;
}

bool is_in_system_root(const char *path) {
  /* Only a normalized path can be compared with the roots. */
  const Root *root = *path == '/' && !strstr(path, "/.") && !strstr(path, "//") ? find_root(path) : NULL;
  return root && root->flags & ROOT_SYSTEM;
}

bool is_in_root(const char *path) { return find_root(path) != NULL; }

bool is_in_scratch_home(const char *path) {
  const Root *root = *path == '/' ? find_root(path) : NULL;
  return root && root->flags & ROOT_SCRATCH_HOME;
}

bool is_in_granted_root(const char *path) {
  const Root *root = strstr(path, "/../") ? NULL : find_root(path);
  return root && root->flags & (ROOT_SYSTEM | ROOT_GUARDED);
}

long classify_path(const char *path, Access access, Classification *classification) {
  const Root *root = *path == '/' ? find_root(path) : NULL;
  *classification = (Classification){.is_accessible = root != NULL,
                                     .is_writable = root && root->flags & ROOT_WRITABLE,
                                     .is_guarded = root && root->flags & ROOT_GUARDED,
                                     .is_stored = root && root->flags & ROOT_STORE,
                                     .is_metered = root && root->flags & (ROOT_GUARDED | ROOT_STORE)};
  if (root && root->flags & ROOT_REFUSES_WRITES && access == ACCESS_WRITE) return -EACCES;
  if (!root || !classification->is_guarded) return 0;

  size_t offset = classification->zone_length = strlen(root->path);
  const Zone *zone = get_zone(path, offset);
  /* The root itself has no name in any zone. */
  classification->is_triggered = !path[offset];
  while (zone && path[offset]) {
    const char *name = path + offset + (path[offset] == '/');
    size_t length = strcspn(name, "/");
    offset = name + length - path;
    if (!path[offset]) {
      classification->is_triggered = matches_trigger(&zone->triggers, name, length, access) ||
                                     matches_trigger(&quarantined_names, name, length, access);
    } else if (matches_trigger(&zone->triggers, name, length, ACCESS_READ | ACCESS_WRITE)) {
      zone = get_zone(path, classification->zone_length = offset);
    }
  }
  if (!zone) return -EACCES;
  classification->inspection = zone->inspection;
  return 0;
}

static bool has_matching_component(const Triggers *triggers, const char *path) {
  for (const char *name = path; triggers->count > 0 && *name;) {
    size_t length = strcspn(name, "/");
    if (length > 0 && matches_trigger(triggers, name, length, ACCESS_READ)) return true;
    name += length + (name[length] == '/');
  }
  return false;
}

bool has_virtual_name(const char *path) {
  return has_matching_component(&hidden_names, path) || has_matching_component(&quarantined_names, path);
}

const char *find_cache_relative_path(const char *path) {
  const Root *root = has_host_caches && *path == '/' ? find_root(path) : NULL;
  return root && root->flags & ROOT_HOST_CACHE ? path + root->length : NULL;
}

bool has_index_name(const char *path) { return has_matching_component(&index_names, path); }

bool has_quarantined_files(const char *directory) {
  for (char **path = quarantined_directories; path && *path; path++)
    if (streq(*path, directory)) return true;
  return false;
}

bool is_inspected_name(const char *name) {
  return !strchr(name + 1, '.') || matches_trigger(&inspected_names, name, strlen(name), ACCESS_READ);
}

bool is_inspected_size(Inspection inspection, off_t size) {
  return inspection == INSPECT_MARKED ? size >= min_inspected_bytes && size <= max_inspected_bytes
                                      : inspection == INSPECT_ALL;
}

bool has_content_marker(int fd) {
  static char content[MAX_INSPECTED_BYTES + 1];
  ssize_t length = pread(fd, content, MAX_INSPECTED_BYTES, 0);
  if (length < 0) return true;
  content[length] = 0;
  for (ssize_t offset = 0; offset + (ssize_t)sizeof(uint32_t) <= length; offset++) {
    unsigned key = get_marker_key(content + offset);
    if (!(marker_keys[key / 8] & 1 << key % 8)) continue;
    for (char **marker = markers; *marker; marker++)
      if (!strncmp(content + offset, *marker, strlen(*marker))) return true;
  }
  return false;
}

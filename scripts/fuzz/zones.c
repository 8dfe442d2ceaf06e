/*
 * Compares zone and trigger matching with an uncached model, and the content marker search with memmem(). Each input
 * line is a trigger if it starts with a digit, and otherwise a path. A mock daemon gives each zone half the triggers.
 */
#include "../../native/launcher/files/daemon.h"
#include "../../native/launcher/files/resolver.h"
#include "../../native/launcher/files/zones.h"
#include "fixture.h"
#include <regex.h>
#include <sys/mman.h>

#define MAX_LINES 32

static char *const CONTENT_MARKERS[] = {"PRIVATE KEY", "PRIV_", "AKIA", "ghp_"};
static char *const COPY_SUFFIXES[] = {"~", "#", ".swp"};
static char *const HIDDEN_NAMES[] = {"3.env/", "3/.pem", "2write"};
/* Flags: 1 is writable, 2 is guarded, and 8 is a system root. A root follows the roots that contain it. */
static const struct {
  const char *path;
  long flags;
} TEST_ROOTS[] = {{"/w", 3}, {"/w/r", 2}, {"/w/r/t", 1}, {"/u", 8}, {"/u/w", 3}};

static char *triggers[MAX_LINES];
static size_t trigger_count, quarantined_count;
static int content_fd;
static regex_t suffix_regex;

static unsigned hash_path(const char *path, size_t length) {
  unsigned hash = 0;
  while (length > 0) hash += (uint8_t)path[--length];
  return hash;
}

static size_t select_triggers(const char *zone, size_t length, char **zone_triggers) {
  size_t selected_count = 0;
  for (size_t index = hash_path(zone, length) % 2; index < trigger_count; index += 2)
    zone_triggers[selected_count++] = triggers[index];
  return selected_count;
}

static bool is_failing_zone(const char *zone, size_t length) { return zone[length - 1] == '!'; }

long query_daemon(const Notification *call, Query query, int fd, Response *response) {
  static Message fields;
  assert(!call && fd < 0 && streq(query.operation, "zone"));
  size_t length = strlen(query.path);
  if (is_failing_zone(query.path, length)) return -EIO;
  char *zone_triggers[MAX_LINES];
  free(fields.start);
  fields = (Message){0};
  append_long(&fields, length % 2);
  append_string_list(&fields, zone_triggers, select_triggers(query.path, length, zone_triggers));
  response->fields = fields;
  return VERDICT_ALLOW;
}

/* Returns a copy with the case bit set in every byte. */
static char *fold_case(const char *text, size_t length) {
  char *copy = strndup(text, length);
  for (char *byte = copy; *byte; byte++) *byte |= 0x20;
  return copy;
}

static bool matches_any_name(char *const *candidates, size_t candidate_count, const char *name, size_t length,
                             Access access) {
  bool has_match = false;
  char *folded_name = fold_case(name, length);
  for (size_t index = 0; index < candidate_count; index++) {
    const char *pattern = candidates[index] + 1, *slash = strchrnul(pattern, '/');
    char *prefix = fold_case(pattern, slash - pattern), *suffix = fold_case(slash + (*slash != 0), strlen(slash));
    if ((*candidates[index] - '0') & access && strstr(folded_name, prefix) == folded_name) {
      const char *remainder = folded_name + strlen(prefix);
      has_match |= *slash ? strlen(remainder) >= strlen(suffix) && streq(strchr(remainder, 0) - strlen(suffix), suffix)
                          : !*remainder;
    }
    for (size_t offset = 0; !*pattern && (*candidates[index] - '0') & access && offset < length; offset++)
      has_match |= (unsigned char)name[offset] > 127;
    free(prefix);
    free(suffix);
  }
  free(folded_name);
  return has_match;
}

static bool matches_any_trigger(char *const *candidates, size_t candidate_count, const char *name, size_t length,
                                Access access) {
  bool has_match = matches_any_name(candidates, candidate_count, name, length, access);
  char *stem = strndup(name, length);
  for (regmatch_t suffix; *stem && regexec(&suffix_regex, stem + 1, 1, &suffix, 0) == 0;) {
    stem[suffix.rm_so + 1] = 0;
    for (const char *start = stem; start <= stem + (*stem == '.' || *stem == '#'); start++)
      has_match |= matches_any_name(candidates, candidate_count, start, strlen(start), ACCESS_READ);
  }
  free(stem);
  return has_match;
}

static long classify_with_model(const char *path, Access access, Classification *expected) {
  *expected = (Classification){0};
  for (size_t index = 0; index < sizeof TEST_ROOTS / sizeof *TEST_ROOTS; index++) {
    size_t length = strlen(TEST_ROOTS[index].path);
    bool is_guarded = TEST_ROOTS[index].flags & 2;
    if (strncmp(path, TEST_ROOTS[index].path, length) || (path[length] && path[length] != '/')) continue;
    *expected = (Classification){true, TEST_ROOTS[index].flags & 1, is_guarded, .zone_length = is_guarded ? length : 0};
  }
  if (!expected->is_guarded) return 0;
  expected->is_triggered = !path[expected->zone_length];
  for (const char *end = path + expected->zone_length; *end;) {
    const char *name = end + 1;
    end = strchrnul(name, '/');
    char *zone_triggers[MAX_LINES];
    size_t selected_count = select_triggers(path, expected->zone_length, zone_triggers);
    if (!*end) {
      expected->is_triggered = matches_any_trigger(zone_triggers, selected_count, name, end - name, access) ||
                               matches_any_trigger(triggers, quarantined_count, name, end - name, access);
    } else if (matches_any_trigger(zone_triggers, selected_count, name, end - name, ACCESS_READ | ACCESS_WRITE)) {
      expected->zone_length = end - path;
      if (is_failing_zone(path, expected->zone_length)) return -EACCES;
    }
  }
  expected->inspection = expected->zone_length % 2;
  return 0;
}

static void check_path(const char *path) {
  for (Access access = ACCESS_READ; access <= ACCESS_WRITE; access++) {
    Classification actual, expected;
    long result = classify_path(path, access, &actual);
    assert(result == classify_with_model(path, access, &expected));
    if (is_in_system_root(path))
      assert(result == 0 && is_within(path, "/u") && !actual.is_guarded && !strstr(path, "/../"));
    if (result < 0) continue;
    assert(actual.is_accessible == expected.is_accessible && actual.is_writable == expected.is_writable);
    assert(actual.is_guarded == expected.is_guarded && actual.is_triggered == expected.is_triggered);
    assert(actual.inspection == expected.inspection && actual.zone_length == expected.zone_length);
  }
  bool is_virtual = false;
  for (const char *name = path; *(name += strspn(name, "/")); name += strcspn(name, "/"))
    is_virtual |= matches_any_trigger(HIDDEN_NAMES, 3, name, strcspn(name, "/"), ACCESS_READ) ||
                  matches_any_trigger(triggers, quarantined_count, name, strcspn(name, "/"), ACCESS_READ);
  assert(has_virtual_name(path) == is_virtual);
}

static void check_content(const uint8_t *data, size_t size) {
  assert(ftruncate(content_fd, size) == 0 && pwrite(content_fd, data, size, 0) == (ssize_t)size);
  bool has_marker = false;
  for (size_t index = 0; index < sizeof CONTENT_MARKERS / sizeof *CONTENT_MARKERS; index++)
    has_marker |= memmem(data, size, CONTENT_MARKERS[index], strlen(CONTENT_MARKERS[index])) != NULL;
  assert(has_content_marker(content_fd) == has_marker);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
  (void)argc, (void)argv;
  static Message setup_message;
  append_long(&setup_message, sizeof TEST_ROOTS / sizeof *TEST_ROOTS);
  for (size_t index = sizeof TEST_ROOTS / sizeof *TEST_ROOTS; index-- > 0;) {
    append_string(&setup_message, TEST_ROOTS[index].path);
    append_long(&setup_message, TEST_ROOTS[index].flags);
  }
  append_string_list(&setup_message, HIDDEN_NAMES, 3);
  append_string_list(&setup_message, NULL, 0);
  append_string_list(&setup_message, NULL, 0);
  append_long(&setup_message, 1);
  append_long(&setup_message, 1 << 16);
  append_string_list(&setup_message, CONTENT_MARKERS, sizeof CONTENT_MARKERS / sizeof *CONTENT_MARKERS);
  append_string_list(&setup_message, COPY_SUFFIXES, sizeof COPY_SUFFIXES / sizeof *COPY_SUFFIXES);
  assert(regcomp(&suffix_regex, "(~|#|\\.swp|\\.~?[0-9]+)$", REG_EXTENDED | REG_ICASE) == 0);
  configure_zones(&setup_message);
  content_fd = memfd_create("content", 0);
  return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 1) return -1;
  check_content(data, size);
  char *text = strndup((const char *)data + 1, size - 1), *lines[MAX_LINES];
  size_t line_count = split_lines(text, lines, MAX_LINES);
  trigger_count = 0;
  for (size_t index = 0; index < line_count; index++)
    if (*lines[index] >= '0' && *lines[index] <= '3') triggers[trigger_count++] = lines[index];
  quarantined_count = data[0] % (trigger_count + 1);
  Message quarantined_message = {0};
  append_string_list(&quarantined_message, triggers, quarantined_count);
  append_string_list(&quarantined_message, NULL, 0);
  update_quarantined_files(&quarantined_message);
  for (size_t index = 0; index < line_count; index++) check_path(lines[index]);
  free(text);
  return 0;
}

/*
 * Fuzzes the getdents64() filter on a real directory. The input selects the buffer size, and each line is a kind and a
 * name. The listing must have each visible or quarantined name once, and no hidden name. This process is the job.
 */
#include "../../native/launcher/files/metadata.h"
#include "fixture.h"
#include <dirent.h>
#include <stddef.h>

#define MAX_ENTRIES 64
#define CONTENT_MARKER "SECRET"

typedef enum { KIND_FILE, KIND_DIRECTORY, KIND_CREDENTIAL, KIND_QUARANTINED, KIND_COUNT } Kind;

typedef struct {
  char name[NAME_MAX + 1];
  Kind kind;
  int listed_count;
} Entry;

static char *const HIDDEN_NAMES[] = {"3h/"};
static char *const INSPECTED_NAMES[] = {"3/.j"};
static Entry entries[MAX_ENTRIES];
static size_t entry_count;
static char *root_path;

bool is_notification_valid(const Notification *call) { return call != NULL; }

static Entry *find_entry(const char *name) {
  for (Entry *entry = entries; entry < entries + entry_count; entry++)
    if (streq(entry->name, name)) return entry;
  return NULL;
}

/* The mock daemon hides each name that starts with "h", and each file that the broker sends for inspection. */
long query_daemon(const Notification *call, Query query, int content_fd, Response *response) {
  (void)call;
  static Message fields;
  if (streq(query.operation, "list")) return strrchr(query.path, '/')[1] == 'h' ? -ENOENT : VERDICT_ALLOW;
  if (streq(query.operation, "inspect")) return assert(content_fd >= 0), -ENOENT;
  assert(streq(query.path, root_path));
  free(fields.start);
  fields = (Message){0};
  if (streq(query.operation, "zone")) {
    append_long(&fields, true);
    append_string_list(&fields, HIDDEN_NAMES, 1);
  } else {
    for (Entry *entry = entries; entry < entries + entry_count; entry++)
      if (entry->kind == KIND_QUARANTINED) append_string(&fields, entry->name);
  }
  response->fields = fields;
  return VERDICT_ALLOW;
}

static bool is_visible(const Entry *entry) {
  const char *name = entry->name, *extension = strrchr(name + 1, '.');
  if (entry->kind == KIND_QUARANTINED) return true;
  if (*name == 'h') return false;
  /* The daemon's verdict on a triggered name covers its content. Triggers ignore bit 5 of each byte. */
  size_t length = strlen(name);
  bool has_inspected_suffix = length >= 2 && (name[length - 2] | 0x20) == '.' && (name[length - 1] | 0x20) == 'j';
  return entry->kind != KIND_CREDENTIAL || *name == 'H' || (extension && !has_inspected_suffix);
}

/* A line that ends in "+" is padded to NAME_MAX bytes. */
static void create_entry(const char *line) {
  Entry entry = {.kind = (uint8_t)*line % KIND_COUNT};
  size_t length = strlen(strncpy(entry.name, line + 1, NAME_MAX));
  if (length == 0 || strchr(entry.name, '/') || streq(entry.name, ".") || streq(entry.name, "..")) return;
  if (entry.name[length - 1] == '+') memset(entry.name + length, 'n', NAME_MAX - length);
  if (find_entry(entry.name)) return;
  entries[entry_count++] = entry;
  if (entry.kind == KIND_DIRECTORY) assert(mkdir(entry.name, 0700) == 0);
  if (entry.kind == KIND_DIRECTORY || entry.kind == KIND_QUARANTINED) return;
  const char *content = entry.kind == KIND_CREDENTIAL ? "a " CONTENT_MARKER : "public";
  int fd = creat(entry.name, 0600);
  assert(write(fd, content, strlen(content)) > 0 && close(fd) == 0);
}

static size_t get_record_size(const char *name) {
  return (offsetof(struct dirent64, d_name) + strlen(name) + 8) & ~7UL;
}

/* Counts the records of a whole listing in `entries`. Returns 0, or the negative errno that ended it. */
static long read_directory(unsigned buffer_size) {
  char *buffer = malloc(buffer_size);
  int fd = open(".", O_RDONLY | O_DIRECTORY), dot_count = 0;
  long length;
  while ((length = emulate_getdents(&(Notification){.pid = getpid()}, fd, (uintptr_t)buffer, buffer_size)) > 0) {
    assert(length <= buffer_size);
    for (long offset = 0; offset < length;) {
      const char *name = buffer + offset + offsetof(struct dirent64, d_name);
      unsigned short record_size;
      memcpy(&record_size, buffer + offset + offsetof(struct dirent64, d_reclen), sizeof record_size);
      assert(record_size == get_record_size(name) && (offset += record_size) <= length);
      if (streq(name, ".") || streq(name, "..")) dot_count++;
      else assert(find_entry(name) && ++find_entry(name)->listed_count == 1);
    }
  }
  assert(length < 0 || dot_count == 2);
  close(fd);
  free(buffer);
  return length;
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
  (void)argc, (void)argv;
  static Message setup_message;
  root_path = strdup(enter_temporary_directory());
  append_string_list(&setup_message, &root_path, 1);
  append_long(&setup_message, 3);
  append_string_list(&setup_message, HIDDEN_NAMES, 1);
  append_string_list(&setup_message, INSPECTED_NAMES, 1);
  append_string_list(&setup_message, NULL, 0);
  append_long(&setup_message, 1);
  append_long(&setup_message, 1 << 16);
  append_string_list(&setup_message, (char *[]){CONTENT_MARKER}, 1);
  configure_zones(&setup_message);
  return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 2) return -1;
  unsigned buffer_size = data[0] << data[1] % 11;
  char *text = strndup((const char *)data + 2, size - 2), *lines[MAX_ENTRIES];
  size_t line_count = split_lines(text, lines, MAX_ENTRIES), quarantined_bytes = 0,
         max_record_size = get_record_size("..");
  entry_count = 0;
  for (size_t index = 0; index < line_count; index++) create_entry(lines[index]);
  for (Entry *entry = entries; entry < entries + entry_count; entry++) {
    if (entry->kind == KIND_QUARANTINED) quarantined_bytes += get_record_size(entry->name);
    else if (get_record_size(entry->name) > max_record_size) max_record_size = get_record_size(entry->name);
  }
  Message quarantined_message = {0};
  append_string_list(&quarantined_message, NULL, 0);
  append_string_list(&quarantined_message, &root_path, quarantined_bytes > 0);
  update_quarantined_files(&quarantined_message);

  /* All quarantined files must fit in the first buffer, with one more record. */
  long result = read_directory(buffer_size);
  if (quarantined_bytes > 0 && quarantined_bytes + sizeof(struct dirent64) > buffer_size) assert(result == -EOVERFLOW);
  else assert(result == (max_record_size > buffer_size ? -EINVAL : 0));
  for (Entry *entry = entries; entry < entries + entry_count; entry++) {
    assert(result < 0 ? entry->listed_count <= is_visible(entry) : entry->listed_count == is_visible(entry));
    assert(entry->kind == KIND_QUARANTINED || remove(entry->name) == 0);
  }
  free(text);
  return 0;
}

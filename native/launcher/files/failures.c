#include "failures.h"
#include "daemon.h"
#include "redirects.h"
#include "zones.h"
#include <elf.h>

#define MAX_RECORDS 256
#define HEADER_BYTES 256

typedef struct {
  const char *operation;
  char *text;
} Record;

/* A ring of distinct records. The newest are kept, because a program usually exits soon after the call that failed. */
typedef struct {
  Record records[MAX_RECORDS];
  uint32_t hashes[MAX_RECORDS];
  unsigned next_index;
} RecordBuffer;

/* Separate buffers, so that a search through many paths does not evict a refused call. */
static RecordBuffer lookup_records, refusal_records;

static void add_record(RecordBuffer *buffer, const char *operation, const char *text) {
  uint32_t hash = (unsigned char)*operation;
  for (const char *byte = text; *byte; byte++) hash = hash * 31 + (unsigned char)*byte;
  for (int index = 0; index < MAX_RECORDS; index++) {
    const Record *record = &buffer->records[index];
    if (buffer->hashes[index] == hash && record->text && streq(record->text, text)) return;
  }
  unsigned index = buffer->next_index++ % MAX_RECORDS;
  free(buffer->records[index].text);
  buffer->records[index] = (Record){operation, strdup(text)};
  buffer->hashes[index] = hash;
}

void record_lookup(const char *operation, const char *path) {
  if (*path != '/' || is_within(path, "/proc") || is_within(path, "/dev")) return;
  /* A program in a grant can be a symlink to a path outside it. */
  if (strstr(path, "/bin/") || !is_in_granted_root(path)) add_record(&lookup_records, operation, path);
}

void record_execution(const char *path, const Target *target) {
  if (!S_ISREG(target->status.st_mode) || !(target->status.st_mode & 0111)) return;
  char header[HEADER_BYTES] = "";
  int fd = open_target(target, O_RDONLY | O_NONBLOCK | O_NOCTTY, 0);
  ssize_t length = fd < 0 ? -1 : read(fd, header, sizeof header - 1);
  if (fd >= 0) close(fd);
  if (length < 0 || !is_in_root(target->path)) {
    record_lookup("execute", *path == '/' ? path : target->path);
  } else if (memcmp(header, ELFMAG, SELFMAG) == 0 && header[EI_CLASS] == ELFCLASS32) {
    add_record(&refusal_records, "abi", target->path);
  } else if (strncmp(header, "#!", 2) == 0) {
    char *interpreter = header + 2 + strspn(header + 2, " \t");
    interpreter[strcspn(interpreter, " \t\n")] = 0;
    record_lookup("interpreter", interpreter);
  }
}

long refuse_call(const Notification *call) {
  char syscall_number[24];
  snprintf(syscall_number, sizeof syscall_number, "%ld", call->nr);
  add_record(&refusal_records, "syscall", syscall_number);
  return -EPERM;
}

static bool is_accessible(const char *path) { return is_in_root(path) && access(path, F_OK) == 0; }

/* A connect() is recorded without its result, and a job may create a path after a lookup has failed. */
static bool is_available(const Record *record) {
  bool is_lookup =
      streq(record->operation, "stat") || streq(record->operation, "read") || streq(record->operation, "connect");
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s", record->text);
  return is_lookup && (is_accessible(path) || (convert_to_host_path(path) && is_accessible(path)));
}

static void report_buffer(const RecordBuffer *buffer) {
  for (unsigned offset = 0; offset < MAX_RECORDS; offset++) {
    const Record *record = &buffer->records[(buffer->next_index + offset) % MAX_RECORDS];
    if (record->text && !is_available(record)) report_operation("failure", 0, record->operation, record->text);
  }
}

void report_failure_records(void) {
  report_buffer(&refusal_records);
  report_buffer(&lookup_records);
}

/* Helpers for all fuzz targets: a temporary directory, and input lines as message fields. */
#pragma once
#include "../../native/launcher/messages.h"
#include <assert.h>

/* Creates a directory in the working directory and enters it. Returns its absolute path. */
static inline const char *enter_temporary_directory(void) {
  static char path[PATH_MAX];
  char name[] = "fuzz-XXXXXX";
  assert(mkdtemp(name) && chdir(name) == 0 && getcwd(path, sizeof path));
  return path;
}

/* Splits `text` in place into at most `max_count` non-empty lines. Returns their count. */
static inline size_t split_lines(char *text, char **lines, size_t max_count) {
  size_t line_count = 0;
  for (char *line = strtok(text, "\n"); line && line_count < max_count; line = strtok(NULL, "\n"))
    lines[line_count++] = line;
  return line_count;
}

/* The buffer has the exact size, so AddressSanitizer detects a read past the last field. The caller frees `start`. */
static inline void append_string(Message *message, const char *text) {
  uint32_t length = strlen(text);
  size_t offset = message->start ? message->end - message->start : 0, body_size = offset + sizeof length + length + 1;
  char *body = realloc(message->start, body_size);
  memcpy(body + offset, &length, sizeof length);
  memcpy(body + offset + sizeof length, text, length + 1);
  *message = (Message){body, body, body + body_size, 0};
}

static inline void append_long(Message *message, long value) {
  char digits[24];
  snprintf(digits, sizeof digits, "%ld", value);
  append_string(message, digits);
}

static inline void append_string_list(Message *message, char *const *strings, size_t string_count) {
  append_long(message, string_count);
  for (size_t index = 0; index < string_count; index++) append_string(message, strings[index]);
}

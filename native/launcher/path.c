/* The bounded path builder. */
#include "path.h"
#include "common.h"
#include <stdarg.h>

/* Appends to the string in `path`, a buffer of `capacity` bytes. On overflow, returns false and appends nothing. */
bool append_path(char *path, size_t capacity, const char *format, ...) {
  size_t length = strlen(path);
  va_list values;
  va_start(values, format);
  int appended_length = vsnprintf(path + length, capacity - length, format, values);
  va_end(values);
  if (appended_length >= 0 && (size_t)appended_length < capacity - length) return true;
  path[length] = 0;
  errno = ENAMETOOLONG;
  return false;
}

#include "program-search.h"
#include "files/access.h"
#include "files/failures.h"
#include "path.h"

void request_program_search(ProgramSearch *search, const char *name) {
  const char *search_path = getenv("PATH");
  if (!search_path || strchr(name, '/') || !append_path(search->name, sizeof search->name, "%s", name) ||
      !append_path(search->search_path, sizeof search->search_path, "%s", search_path))
    *search->name = 0;
}

void run_program_search(ProgramSearch *search) {
  /* `explain` reports each failed execve(). */
  if (!*search->name || is_explaining()) return;
  char *remaining_entries = search->search_path, *path = search->result_path;
  /* A relative entry depends on the working directory, which the child has not entered yet. */
  for (const char *entry; (entry = strsep(&remaining_entries, ":")) && *entry == '/';) {
    *path = 0;
    if (!append_path(path, sizeof search->result_path, "%s/%s", entry, search->name)) return;
    SCOPED_TARGET(target);
    long result = resolve_path(NULL, AT_FDCWD, path, LAST_FOLLOW, &target);
    bool is_missing = result == -ENOENT || (result == 0 && !target.exists);
    if (!is_missing) {
      search->has_result = true;
      return;
    }
    record_lookup("execute", target.path);
    record_lookup("execute", path);
  }
}

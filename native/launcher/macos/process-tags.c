/*
 * Finds a command's processes. macOS has no PID namespace and no subreaper, so a daemonized process has no link to its
 * supervisor. It keeps its Seatbelt profile, which alone allows lookup of one random Mach name: the tag.
 */
#include "process-tags.h"
#include "../common.h"
#include <libproc.h>

#define MAX_PIDS 100000 /* the kernel's highest is 99999 */
#define MAX_LISTING_COUNT 100
#define FILTER_GLOBAL_NAME 2

/* In libSystem, but in no public header. Returns 0 if process `pid` may perform `operation`. */
extern int sandbox_check(pid_t pid, const char *operation, int filter, ...);
extern const int SANDBOX_CHECK_NO_REPORT;

static uint64_t tag_secrets[2];
static pid_t listed_pids[MAX_PIDS];

void generate_tag_secrets(void) { arc4random_buf(tag_secrets, sizeof tag_secrets); }

static const char *format_tag(pid_t supervisor_pid, int secret_index) {
  static char name[64];
  snprintf(name, sizeof name, "cordon.%016llx.%d", (unsigned long long)tag_secrets[secret_index], supervisor_pid);
  return name;
}

const char *get_process_tag(pid_t supervisor_pid) { return format_tag(supervisor_pid, 0); }

static bool can_look_up_name(pid_t pid, const char *name) {
  return sandbox_check(pid, "mach-lookup", FILTER_GLOBAL_NAME | SANDBOX_CHECK_NO_REPORT, name) == 0;
}

/*
 * An unconfined process can look up any name, so a second name must be denied. That is tested first: in the other
 * order, an unrelated process that enters a sandbox between the two tests would match.
 */
bool has_process_tag(pid_t pid, pid_t supervisor_pid) {
  return !can_look_up_name(pid, format_tag(supervisor_pid, 1)) &&
         can_look_up_name(pid, get_process_tag(supervisor_pid));
}

int count_user_processes(void) {
  int byte_count = proc_listpids(PROC_UID_ONLY, getuid(), listed_pids, sizeof listed_pids);
  if (byte_count <= 0) exit_with_errno("proc_listpids");
  return byte_count / sizeof *listed_pids;
}

/*
 * Returns false only if the command has no process. A process can fork and exit between the listing and the test, so
 * the listing repeats until it contains no unvisited pid.
 */
bool visit_command_processes(pid_t supervisor_pid, void (*visit_process)(pid_t)) {
  static bool is_visited[MAX_PIDS];
  memset(is_visited, 0, sizeof is_visited);
  bool has_process = false, has_new_pids = true;
  for (int attempt = 0; has_new_pids && attempt < MAX_LISTING_COUNT; attempt++) {
    has_new_pids = false;
    for (int index = 0, pid_count = count_user_processes(); index < pid_count; index++) {
      pid_t pid = listed_pids[index];
      if (pid <= 0 || pid >= MAX_PIDS || is_visited[pid]) continue;
      is_visited[pid] = has_new_pids = true;
      if (!has_process_tag(pid, supervisor_pid)) continue;
      has_process = true;
      if (visit_process) visit_process(pid);
    }
  }
  return has_process || has_new_pids;
}

static void kill_process(pid_t pid) { kill(pid, SIGKILL); }

/* Returns true if processes may remain, in which case the caller must repeat the call. */
bool kill_command_processes(pid_t supervisor_pid) { return visit_command_processes(supervisor_pid, kill_process); }

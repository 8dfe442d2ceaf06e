#include "restart.h"
#include "../process.h"
#include <elf.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

#define ERESTARTNOINTR 513
#define SYSCALL_STOP_SIGNAL (SIGTRAP | 0x80)
#define RED_ZONE_BYTES 128
/* Go handles signals on another stack, and reserves only about 800 bytes below a goroutine's stack pointer. */
#define MAX_STACK_BYTES 384
#define MAX_ARGUMENT_COUNT (1 << 16)

typedef struct user_regs_struct Registers;

typedef struct Restart {
  struct Restart *next;
  pid_t thread_id;
  long nr;
  int path_index;
  unsigned long long old_arguments[6];
  enum { PHASE_WAITING, PHASE_MAPPING, PHASE_RUNNING } phase;
  ReturnListener *on_return; /* If set, no argument is replaced. */
  Registers entry_registers;
  uint64_t mapping_address;
  /* `data` has the argv, the path and the new strings. The first `argv_count` elements are offsets in `data`. */
  size_t argv_count, path_offset, size;
  uint64_t data[];
} Restart;

static Restart *restarts;

static bool transfer_registers(int request, pid_t thread_id, Registers *registers) {
  return ptrace(request, thread_id, NT_PRSTATUS, &(struct iovec){registers, sizeof *registers}) == 0;
}

#ifdef __x86_64__
#define STACK_POINTER rsp
#define SYSCALL_NUMBER orig_rax
#define SYSCALL_RESULT rax
#define FIRST_PRESERVED_ARGUMENT 0

static unsigned long long *get_argument(Registers *registers, int index) {
  unsigned long long *arguments[] = {&registers->rdi, &registers->rsi, &registers->rdx,
                                     &registers->r10, &registers->r8,  &registers->r9};
  return arguments[index];
}

static bool set_syscall_number(pid_t thread_id, Registers *registers, int nr) {
  registers->orig_rax = nr;
  return transfer_registers(PTRACE_SETREGSET, thread_id, registers);
}

static void rewind_syscall(Registers *registers) { registers->rip -= 2, registers->rax = registers->orig_rax; }
#else
#define STACK_POINTER sp
#define SYSCALL_NUMBER regs[8]
#define SYSCALL_RESULT regs[0]
#define FIRST_PRESERVED_ARGUMENT 1 /* x0 receives the result. */

static unsigned long long *get_argument(Registers *registers, int index) { return &registers->regs[index]; }

static bool set_syscall_number(pid_t thread_id, Registers *registers, int nr) {
  return transfer_registers(PTRACE_SETREGSET, thread_id, registers) &&
         ptrace(PTRACE_SETREGSET, thread_id, NT_ARM_SYSTEM_CALL, &(struct iovec){&nr, sizeof nr}) == 0;
}

static void rewind_syscall(Registers *registers) { registers->pc -= 4; }
#endif

static Restart **find_restart(pid_t thread_id) {
  Restart **link = &restarts;
  while (*link && (*link)->thread_id != thread_id) link = &(*link)->next;
  return link;
}

static void remove_restart(pid_t thread_id) {
  Restart **link = find_restart(thread_id), *restart = *link;
  if (restart) *link = restart->next;
  free(restart);
}

/* Takes ownership of `restart`. */
static long attach_thread(const Notification *call, Restart *restart) {
  /* This fails if the thread has a tracer, or if the host forbids tracing. */
  if (ptrace(PTRACE_SEIZE, call->pid, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXEC)) return free(restart), -EACCES;
  remove_restart(call->pid);
  restart->thread_id = call->pid;
  restart->nr = call->nr;
  memcpy(restart->old_arguments, call->args, sizeof restart->old_arguments);
  restart->next = restarts;
  restarts = restart;
  ptrace(PTRACE_INTERRUPT, call->pid, 0, 0);
  send_result(call, -ERESTARTNOINTR);
  return RESPONSE_SENT;
}

/* Reads the elements of an argv after its first, including the NULL. Returns their count, or a negative errno. */
static long read_argv_tail(const Notification *call, uint64_t address, uint64_t *pointers) {
  ssize_t byte_count = read_process_memory(call->pid, address, pointers, MAX_ARGUMENT_COUNT * sizeof *pointers);
  if (!address || (byte_count > 0 && !pointers[0])) return pointers[1] = 0, 1;
  for (long index = 1; index < byte_count / (long)sizeof *pointers; index++)
    if (!pointers[index]) return index;
  return byte_count == MAX_ARGUMENT_COUNT * sizeof *pointers ? -E2BIG : -EFAULT;
}

long restart_call(const Notification *call, int path_index, const char *path, const char *const *argv, int argv_count) {
  static uint64_t old_argv[MAX_ARGUMENT_COUNT];
  long tail_count = argv_count > 0 ? read_argv_tail(call, call->args[path_index + 1], old_argv) : 0;
  if (tail_count < 0) return tail_count;
  size_t path_offset = (argv_count + tail_count) * sizeof(uint64_t), size = path_offset + strlen(path) + 1;
  for (int index = 0; index < argv_count; index++) size += strlen(argv[index]) + 1;
  Restart *restart = malloc(sizeof *restart + size);
  if (!restart) return -ENOMEM;
  *restart = (Restart){.path_index = path_index, .argv_count = argv_count, .path_offset = path_offset, .size = size};
  memcpy(restart->data + argv_count, old_argv + 1, tail_count * sizeof(uint64_t));
  char *end = stpcpy((char *)restart->data + path_offset, path) + 1;
  for (int index = 0; index < argv_count; index++) {
    restart->data[index] = end - (char *)restart->data;
    end = stpcpy(end, argv[index]) + 1;
  }
  return attach_thread(call, restart);
}

long trace_call(const Notification *call, ReturnListener *on_return) {
  Restart *restart = malloc(sizeof *restart);
  if (!restart) return -ENOMEM;
  *restart = (Restart){.on_return = on_return};
  return attach_thread(call, restart);
}

/*
 * An entry can be stale: another thread's execve() replaces a traced first thread and takes its id, and waitpid()
 * reports nothing. So every argument that was not replaced must match, in particular the flags of an open.
 */
bool is_restarted_call(const Notification *call) {
  const Restart *restart = *find_restart(call->pid);
  if (!restart || restart->phase != PHASE_RUNNING) return false;
  bool is_same_call = call->nr == restart->nr;
  for (int index = 0; index < 6; index++) {
    bool is_replaced = index == restart->path_index || (index == restart->path_index + 1 && restart->argv_count > 0);
    if (!is_replaced && call->args[index] != restart->old_arguments[index]) is_same_call = false;
  }
  if (!is_same_call) remove_restart(call->pid);
  return is_same_call;
}

static bool write_data(Restart *restart, uint64_t address) {
  for (size_t index = 0; index < restart->argv_count; index++) restart->data[index] += address;
  bool is_written = write_process_memory(restart->thread_id, address, restart->data, restart->size);
  for (size_t index = 0; index < restart->argv_count; index++) restart->data[index] -= address;
  return is_written;
}

/* Turns the call into an mmap(), after which it is repeated. The mapping stays until the process exits or executes. */
static bool start_mapping(Restart *restart, Registers *registers) {
  restart->entry_registers = *registers;
  const long arguments[] = {0, (long)restart->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0};
  for (int index = 0; index < 6; index++) *get_argument(registers, index) = arguments[index];
  restart->phase = PHASE_MAPPING;
  return set_syscall_number(restart->thread_id, registers, SYS_mmap);
}

static bool finish_mapping(Restart *restart) {
  Registers registers;
  if (!transfer_registers(PTRACE_GETREGSET, restart->thread_id, &registers)) return false;
  restart->mapping_address = registers.SYSCALL_RESULT;
  restart->phase = PHASE_WAITING;
  rewind_syscall(&restart->entry_registers);
  return transfer_registers(PTRACE_SETREGSET, restart->thread_id, &restart->entry_registers);
}

/* Small data goes on the thread's stack, below the red zone, where a signal frame would go. */
static bool replace_arguments(Restart *restart) {
  Registers registers;
  if (!transfer_registers(PTRACE_GETREGSET, restart->thread_id, &registers) ||
      (long)registers.SYSCALL_NUMBER != restart->nr ||
      *get_argument(&registers, restart->path_index) != restart->old_arguments[restart->path_index])
    return false;
  if (restart->on_return) return restart->phase = PHASE_RUNNING, true;
  uint64_t address = restart->mapping_address;
  if (!address) address = (registers.STACK_POINTER - RED_ZONE_BYTES - restart->size) & ~15ULL;
  bool is_written = (restart->mapping_address || restart->size <= MAX_STACK_BYTES) && write_data(restart, address);
  if (!is_written && !restart->mapping_address) return start_mapping(restart, &registers);
  /* If mmap() failed, the call fails with EFAULT. */
  *get_argument(&registers, restart->path_index) = is_written ? address + restart->path_offset : 0;
  if (restart->argv_count > 0) *get_argument(&registers, restart->path_index + 1) = address;
  restart->phase = PHASE_RUNNING;
  return transfer_registers(PTRACE_SETREGSET, restart->thread_id, &registers);
}

static void finish_call(const Restart *restart) {
  Registers registers;
  if (!transfer_registers(PTRACE_GETREGSET, restart->thread_id, &registers)) return;
  Notification call = {.listener = -1, .pid = restart->thread_id, .nr = restart->nr, .args = restart->old_arguments};
  if (restart->on_return) return restart->on_return(&call, (long)registers.SYSCALL_RESULT);
  /* The system call ABI preserves the argument registers. */
  for (int index = restart->path_index; index < restart->path_index + 2; index++)
    if (index >= FIRST_PRESERVED_ARGUMENT) *get_argument(&registers, index) = restart->old_arguments[index];
  transfer_registers(PTRACE_SETREGSET, restart->thread_id, &registers);
}

/*
 * A thread stops three times: for the interrupt, on entry to the restarted call, and on its return or successful exec.
 * After any other stop, such as for a signal, it is detached, and repeats the call with its own arguments.
 */
bool handle_trace_event(pid_t thread_id, int status) {
  if (!WIFSTOPPED(status)) return remove_restart(thread_id), false;
  Restart *restart = *find_restart(thread_id);
  int event = status >> 16, stop_signal = WSTOPSIG(status);
  bool is_syscall_stop = stop_signal == SYSCALL_STOP_SIGNAL;
  bool keeps_tracing = restart && event == PTRACE_EVENT_STOP && stop_signal == SIGTRAP;
  if (restart && is_syscall_stop) {
    if (restart->phase == PHASE_RUNNING) finish_call(restart);
    else keeps_tracing = restart->phase == PHASE_MAPPING ? finish_mapping(restart) : replace_arguments(restart);
  }
  if (keeps_tracing) return ptrace(PTRACE_SYSCALL, thread_id, 0, 0), true;
  /* execve() gives a thread the id of its process. */
  unsigned long old_thread_id;
  if (event == PTRACE_EVENT_EXEC && !ptrace(PTRACE_GETEVENTMSG, thread_id, 0, &old_thread_id))
    remove_restart((pid_t)old_thread_id);
  remove_restart(thread_id);
  ptrace(PTRACE_DETACH, thread_id, 0, event || is_syscall_stop ? 0 : stop_signal);
  return true;
}

/*
 * The job's own thread receives the datagram, so that timeouts, signals and control messages work. The broker traces
 * the call, and rewrites the address when it returns.
 */
#include "senders.h"
#include "../files/restart.h"
#include "../files/socket-names.h"
#include "../process.h"
#include "loopback.h"
#include <stddef.h>
#include <sys/param.h>

/* Returns the new length of `address`, or 0 if it is unchanged. */
static socklen_t convert_sender_address(Address *address) {
  Endpoint sender;
  if (!parse_endpoint(address, &sender)) return convert_unix_address(&address->local);
  if (sender.format != FORMAT_IPV4_MAPPED || !is_ipv6_peer(sender)) return 0;
  return format_endpoint((Endpoint){INADDR_LOOPBACK, sender.port, FORMAT_IPV6}, address);
}

static uint64_t get_header_pointer(const Notification *call, long index) {
  return call->args[1] + index * sizeof(struct mmsghdr);
}

/* Returns the address buffer of message `index`. A field that cannot be read is 0. */
static struct msghdr read_header(const Notification *call, long index) {
  struct msghdr header = {0};
  if (call->nr != SYS_recvfrom) read_process_memory(call->pid, get_header_pointer(call, index), &header, sizeof header);
  else if ((header.msg_name = (void *)call->args[4]))
    read_process_memory(call->pid, call->args[5], &header.msg_namelen, sizeof header.msg_namelen);
  return header;
}

static void rewrite_sender_addresses(const Notification *call, long result) {
  for (long index = 0; index < (call->nr == SYS_recvmmsg ? result : result >= 0); index++) {
    struct msghdr header = read_header(call, index);
    Address address = {.storage = {0}};
    socklen_t length = MIN(header.msg_namelen, sizeof address.local);
    read_process_memory(call->pid, (uintptr_t)header.msg_name, &address, length);
    if ((length = convert_sender_address(&address)) == 0) continue;
    uint64_t length_pointer = call->nr == SYS_recvfrom
                                  ? call->args[5]
                                  : get_header_pointer(call, index) + offsetof(struct msghdr, msg_namelen);
    write_process_memory(call->pid, (uintptr_t)header.msg_name, &address, length);
    write_process_memory(call->pid, length_pointer, &length, sizeof length);
  }
}

long trace_receive(const Notification *call, const SocketState *state) {
  bool is_unix = state->kind == SOCKET_UNIX_DATAGRAM;
  if (!is_unix && !(state->kind == SOCKET_UDP && state->flags & STATE_IPV6)) return CONTINUE_SYSCALL;
  /* The kernel overwrites each buffer's capacity, so only a buffer that fits every address can be rewritten. */
  size_t min_capacity = is_unix ? sizeof(struct sockaddr_un) : sizeof(struct sockaddr_in6);
  for (long index = 0; index < (call->nr == SYS_recvmmsg ? MIN((uint32_t)call->args[2], IOV_MAX) : 1); index++) {
    struct msghdr header = read_header(call, index);
    if (!header.msg_name || header.msg_namelen < min_capacity) return CONTINUE_SYSCALL;
  }
  return trace_call(call, rewrite_sender_addresses) == RESPONSE_SENT ? RESPONSE_SENT : CONTINUE_SYSCALL;
}

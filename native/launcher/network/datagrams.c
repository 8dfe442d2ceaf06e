/*
 * A seccomp filter cannot identify a UDP socket, and a job can replace the descriptor of a call that the
 * broker continues. So a job's UDP sockets are shut down for writing, and the broker sends each datagram from a socket
 * of its own. A send that the broker does not receive fails with EPIPE.
 */
#include "datagrams.h"
#include "loopback.h"
#include <linux/filter.h>
#include <linux/if_ether.h>
#include <netinet/ip.h>
#include <stddef.h>
#include <sys/param.h>

#define MAX_DATAGRAM_BYTES 0xffff

bool confine_datagram_socket(int fd) {
  /* SO_BINDTODEVICE is not enough: a connect() to AF_UNSPEC resets it. */
  struct sock_filter instructions[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SKF_AD_OFF + SKF_AD_IFINDEX),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, LOOPBACK_INDEX, 0, 6),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SKF_AD_OFF + SKF_AD_PROTOCOL),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ETH_P_IP, 0, 4),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SKF_NET_OFF + (int)offsetof(struct iphdr, daddr)),
      BPF_STMT(BPF_ALU | BPF_AND | BPF_K, ~1U),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, get_sandbox_address(), 0, 1),
      BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
      BPF_STMT(BPF_RET | BPF_K, 0),
  };
  struct sock_fprog program = {sizeof instructions / sizeof *instructions, instructions};
  /* shutdown() takes effect on an unconnected socket, although it fails with ENOTCONN. */
  return (!shutdown(fd, SHUT_WR) || errno == ENOTCONN) &&
         !setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program) &&
         !setsockopt(fd, SOL_SOCKET, SO_LOCK_FILTER, &(int){1}, sizeof(int));
}

/* Returns the real source address of datagrams from `port`, in the address family of `peer`. */
static uint32_t select_source_address(Endpoint peer, in_port_t port) {
  if (is_ipv6_peer(peer)) return get_ipv6_source_address();
  return is_port_bound(SOCK_DGRAM, INADDR_LOOPBACK, port) ? get_ipv6_source_address() + 1 : INADDR_LOOPBACK;
}

/* The real connection only selects the datagrams that the socket receives. */
long connect_datagram_socket(int fd, SocketState *state, const Address *address) {
  Endpoint peer = {0};
  bool is_disconnect = address->any.sa_family == AF_UNSPEC;
  if (!is_disconnect && !parse_endpoint(address, &peer)) return -ENETUNREACH;
  if (state->flags & STATE_IPV6 && peer.format == FORMAT_IPV4) peer.format = FORMAT_IPV4_MAPPED;
  if (is_disconnect) {
    state->peer = peer;
    if (fd < 0 || connect(fd, &address->any, sizeof address->any)) return fd < 0 ? 0 : -errno;
    /* The kernel releases an ephemeral port. */
    if (!get_local_port(fd)) state->local = (Endpoint){0};
    return 0;
  }
  long result = state->local.format ? 0 : bind_ephemeral_port(fd, state);
  if (result < 0) return result;
  Address source_address;
  uint8_t format = state->flags & STATE_IPV6 ? FORMAT_IPV4_MAPPED : FORMAT_IPV4;
  socklen_t address_length =
      format_endpoint((Endpoint){select_source_address(peer, peer.port), peer.port, format}, &source_address);
  if (fd >= 0 && connect(fd, &source_address.any, address_length)) return -errno;
  set_peer(state, peer);
  return 0;
}

/* Returns `size_bytes`, or a negative errno. */
static long send_datagram(const SocketState *state, Endpoint peer, const char *data, size_t size_bytes) {
  long result = state->peer.format ? -ECONNREFUSED : (long)size_bytes;
  uint32_t host = find_server_address(SOCK_DGRAM, peer);
  /* This bind fails if the host has the port on the wildcard address, and prevents that until the datagram is sent. */
  int guard_fd = host ? open_bound_socket(SOCK_DGRAM, get_probe_address(), peer.port) : -1;
  if (guard_fd < 0) return result;
  /* The source address is exclusive too, so no ICMP error reaches a host socket. */
  int fd = open_bound_socket(SOCK_DGRAM, select_source_address(peer, state->local.port), state->local.port);
  if (fd < 0) fd = open_bound_socket(SOCK_DGRAM, get_probe_address(), state->local.port);
  Address address;
  socklen_t address_length = format_endpoint((Endpoint){host, peer.port, FORMAT_IPV4}, &address);
  result = sendto(fd < 0 ? guard_fd : fd, data, size_bytes, MSG_DONTWAIT, &address.any, address_length);
  if (result < 0) result = -errno;
  if (fd >= 0) close(fd);
  close(guard_fd);
  return result;
}

static long read_destination(const Notification *call, const struct msghdr *header, Endpoint *peer) {
  Address address = {.storage = {0}};
  if (!header->msg_name || !header->msg_namelen) return peer->format ? 0 : -EDESTADDRREQ;
  long result = read_job_memory(call, (uintptr_t)header->msg_name, &address, MIN(header->msg_namelen, sizeof address));
  if (result < 0) return result;
  if (address.any.sa_family != AF_INET && address.any.sa_family != AF_INET6) return -EAFNOSUPPORT;
  size_t min_length =
      address.any.sa_family == AF_INET ? sizeof address.v4 : offsetof(struct sockaddr_in6, sin6_scope_id);
  if (header->msg_namelen < min_length || !address.v4.sin_port) return -EINVAL;
  return parse_endpoint(&address, peer) ? 0 : -ENETUNREACH;
}

long read_message_data(const Notification *call, const struct msghdr *header, const struct iovec *buffer, char *data,
                       size_t capacity) {
  size_t size_bytes = 0;
  if (header->msg_iovlen > IOV_MAX) return -EMSGSIZE;
  for (size_t index = 0; index < header->msg_iovlen; index++) {
    struct iovec chunk = buffer ? *buffer : (struct iovec){0};
    long result =
        buffer ? 0 : read_job_memory(call, (uintptr_t)header->msg_iov + index * sizeof chunk, &chunk, sizeof chunk);
    if (result == 0 && chunk.iov_len > capacity - size_bytes) result = -EMSGSIZE;
    if (result == 0) result = read_job_memory(call, (uintptr_t)chunk.iov_base, data + size_bytes, chunk.iov_len);
    if (result < 0) return result;
    size_bytes += chunk.iov_len;
  }
  return (long)size_bytes;
}

/* Control messages are ignored. */
static long send_job_message(const Notification *call, int fd, SocketState *state, const struct msghdr *header,
                             const struct iovec *buffer) {
  static char data[MAX_DATAGRAM_BYTES];
  Endpoint peer = state->peer;
  long result = header->msg_iovlen > IOV_MAX ? -EMSGSIZE : read_destination(call, header, &peer);
  long size_bytes = result < 0 ? result : read_message_data(call, header, buffer, data, sizeof data);
  if (size_bytes < 0) return size_bytes;
  if (!state->local.format && (result = bind_ephemeral_port(fd, state)) < 0) return result;
  return send_datagram(state, peer, data, size_bytes);
}

/* Returns the count of messages sent, or the first message's error. */
static long send_job_messages(const Notification *call, int fd, SocketState *state) {
  long result = 0, sent_count = 0;
  for (; sent_count < MIN((uint32_t)call->args[2], IOV_MAX); sent_count++) {
    struct mmsghdr message;
    uint64_t address = call->args[1] + sent_count * sizeof message;
    if ((result = read_job_memory(call, address, &message, sizeof message)) < 0) break;
    if ((result = send_job_message(call, fd, state, &message.msg_hdr, NULL)) < 0) break;
    result = write_job_memory(call, address + offsetof(struct mmsghdr, msg_len), &(unsigned){result}, sizeof(unsigned));
    if (result < 0) break;
  }
  return sent_count > 0 ? sent_count : result;
}

long emulate_send(const Notification *call, int fd, SocketState *state) {
  const unsigned long long *args = call->args;
  struct msghdr header = {.msg_iovlen = 1};
  struct iovec buffer = {(void *)args[1], args[2]};
  bool is_write = call->nr == SYS_write || call->nr == SYS_writev;
  if (!is_write && args[call->nr == SYS_sendmsg ? 2 : 3] & (MSG_MORE | MSG_OOB)) return -EOPNOTSUPP;
  switch (call->nr) {
  case SYS_sendmmsg: return send_job_messages(call, fd, state);
  case SYS_sendmsg: {
    long result = read_job_memory(call, args[1], &header, sizeof header);
    return result < 0 ? result : send_job_message(call, fd, state, &header, NULL);
  }
  case SYS_writev:
    header = (struct msghdr){.msg_iov = (void *)args[1], .msg_iovlen = args[2]};
    return send_job_message(call, fd, state, &header, NULL);
  case SYS_sendto: header.msg_name = (void *)args[4], header.msg_namelen = args[5]; __attribute__((fallthrough));
  default: return send_job_message(call, fd, state, &header, &buffer);
  }
}

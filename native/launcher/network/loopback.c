/*
 * A sandbox has two consecutive IPv4 addresses. The first replaces 127.0.0.0/8 and the wildcard addresses. The second
 * replaces ::1, and :: with IPV6_V6ONLY, so that a server can bind one port in both families.
 */
#include "loopback.h"
#include "../files/caller.h"
#include <linux/netlink.h>

/* 127.128.0.0/10 has an address for every process id. */
#define FIRST_PROBE_ADDRESS 0x7f800000
/* From a sandbox's addresses in 127.64.0.0/10 to its source addresses in 127.192.0.0/10. */
#define SOURCE_ADDRESS_OFFSET 0x800000

static uint32_t sandbox_address;
/* Pairs of a port that a job dials and the gateway's port that serves it. */
static char **gateway_ports;

void configure_loopback(Message *message) {
  sandbox_address = read_long(message);
  gateway_ports = read_string_list(message);
}

uint32_t get_sandbox_address(void) { return sandbox_address; }

uint32_t get_probe_address(void) { return FIRST_PROBE_ADDRESS + getpid(); }

uint32_t get_ipv6_source_address(void) { return sandbox_address + SOURCE_ADDRESS_OFFSET; }

static int bind_new_socket(int type, uint32_t host, in_port_t port, int reuses_address) {
  Address address;
  socklen_t address_length = format_endpoint((Endpoint){host, port, FORMAT_IPV4}, &address);
  int fd = socket(AF_INET, type | SOCK_CLOEXEC, 0);
  if (fd < 0) return -1;
  if (reuses_address) setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &reuses_address, sizeof reuses_address);
  return bind(fd, &address.any, address_length) ? (close(fd), -1) : fd;
}

int open_bound_socket(int type, uint32_t host, in_port_t port) { return bind_new_socket(type, host, port, false); }

/* With SO_REUSEADDR, only a listener conflicts with a TCP socket. Without it, every socket conflicts with a UDP one. */
bool is_port_bound(int type, uint32_t host, in_port_t port) {
  int fd = bind_new_socket(type, host, port, type == SOCK_STREAM);
  if (fd >= 0) close(fd);
  return fd < 0;
}

bool is_ipv6_peer(Endpoint peer) {
  return peer.format == FORMAT_IPV6 || peer.host == sandbox_address + 1 || peer.host == get_ipv6_source_address();
}

/* A dual-stack socket has the first address. */
uint32_t find_server_address(int type, Endpoint peer) {
  if (is_ipv6_peer(peer) && is_port_bound(type, sandbox_address + 1, peer.port)) return sandbox_address + 1;
  return is_port_bound(type, sandbox_address, peer.port) ? sandbox_address : 0;
}

long connect_socket(int fd, const Address *address, socklen_t address_length) {
  int flags = fcntl(fd, F_GETFL);
  fcntl(fd, F_SETFL, flags | O_NONBLOCK);
  long result = connect(fd, &address->any, address_length) ? -errno : 0;
  /* On loopback the result is already known, unless the server's backlog is full. A write then blocks. */
  if (result == -EINPROGRESS && !(flags & O_NONBLOCK))
    result = connect(fd, &address->any, address_length) && errno != EALREADY ? -errno : 0;
  fcntl(fd, F_SETFL, flags);
  return result;
}

/* Returns whether the job set IPV6_V6ONLY. The option must be cleared, since the real address is IPv4-mapped. */
static bool clear_ipv6_only(int fd, SocketState *state) {
  int is_set = 0;
  getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &is_set, &(socklen_t){sizeof is_set});
  if (is_set && !setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int))) state->flags |= STATE_IPV6_ONLY;
  return state->flags & STATE_IPV6_ONLY;
}

static socklen_t format_real_address(Endpoint endpoint, uint32_t host, Address *address) {
  uint8_t format = endpoint.format == FORMAT_IPV4 ? FORMAT_IPV4 : FORMAT_IPV4_MAPPED;
  return format_endpoint((Endpoint){host, endpoint.port, format}, address);
}

in_port_t get_local_port(int fd) {
  Address address = {.storage = {0}};
  getsockname(fd, &address.any, &(socklen_t){sizeof address});
  return address.v4.sin_port;
}

long bind_loopback(int fd, SocketState *state, const Address *address) {
  Endpoint local;
  Address real_address;
  if (!parse_endpoint(address, &local)) return -EADDRNOTAVAIL;
  bool is_ipv6_only = clear_ipv6_only(fd, state);
  if (is_ipv6_only && local.format == FORMAT_IPV4_MAPPED) return -EINVAL;
  bool is_ipv6 =
      local.format == FORMAT_IPV6 ? is_ipv6_only || local.host != INADDR_ANY : local.host == sandbox_address + 1;
  socklen_t address_length = format_real_address(local, sandbox_address + is_ipv6, &real_address);
  if (bind(fd, &real_address.any, address_length)) return -errno;
  state->local = (Endpoint){local.host, get_local_port(fd), local.format};
  return 0;
}

long bind_ephemeral_port(int fd, SocketState *state) {
  Address address = {.storage = {0}};
  address.any.sa_family = state->flags & STATE_IPV6 ? AF_INET6 : AF_INET;
  return fd < 0 ? -EACCES : bind_loopback(fd, state, &address);
}

void set_peer(SocketState *state, Endpoint peer) {
  state->peer = (Endpoint){peer.host ? peer.host : INADDR_LOOPBACK, peer.port, peer.format};
  if (state->local.host == INADDR_ANY) state->local = (Endpoint){INADDR_LOOPBACK, state->local.port, peer.format};
}

/*
 * A host server on the wildcard address would accept a connection to any address, so the port is reserved against one.
 * The kernel retransmits the SYN of a pending connection, so that reservation lasts until the supervisor exits.
 */
static long connect_reserved_port(int fd, Endpoint server, uint32_t host) {
  static bool is_reserved[UINT16_MAX + 1];
  int guard_fd = is_reserved[server.port] ? -1 : open_bound_socket(SOCK_STREAM, get_probe_address(), server.port);
  if (guard_fd < 0 && !is_reserved[server.port]) return -ECONNREFUSED;
  Address address;
  long result = connect_socket(fd, &address, format_real_address(server, host, &address));
  bool is_pending = (result == 0 || result == -EINPROGRESS) && getpeername(fd, &address.any, &(socklen_t){0});
  if (is_pending) is_reserved[server.port] = true;
  else if (guard_fd >= 0) close(guard_fd);
  return result;
}

long connect_stream(int fd, SocketState *state, const Address *address) {
  Endpoint peer;
  if (!parse_endpoint(address, &peer)) return -ENETUNREACH;
  if (clear_ipv6_only(fd, state) && peer.format == FORMAT_IPV4_MAPPED) return -ENETUNREACH;
  Endpoint server = peer;
  if (peer.host == INADDR_LOOPBACK || peer.host == INADDR_ANY)
    for (char **port_pair = gateway_ports; port_pair[0] && port_pair[1]; port_pair += 2)
      if (htons(atoi(port_pair[0])) == peer.port) server.port = htons(atoi(port_pair[1]));
  uint32_t host = find_server_address(SOCK_STREAM, server);
  long result = host ? connect_reserved_port(fd, server, host) : -ECONNREFUSED;
  if (result < 0 && result != -EINPROGRESS) return result;
  state->local.port = get_local_port(fd);
  set_peer(state, peer);
  return result;
}

/* Reads the real addresses of the call's socket. Returns false if they are not the sandbox's. */
static bool read_real_endpoints(const Notification *call, Endpoint *local, Endpoint *peer) {
  Address local_address = {.storage = {0}}, peer_address = {.storage = {0}};
  int fd = duplicate_caller_fd(call, (int)call->args[0]);
  if (fd < 0) return false;
  getsockname(fd, &local_address.any, &(socklen_t){sizeof local_address});
  getpeername(fd, &peer_address.any, &(socklen_t){sizeof peer_address});
  close(fd);
  if (!parse_endpoint(&peer_address, peer)) *peer = (Endpoint){0};
  return parse_endpoint(&local_address, local) && (local->host & ~1U) == sandbox_address;
}

/* The real address is not confidential, so the kernel may respond to any of these calls. */
long emulate_get_name(const Notification *call, const SocketState *state) {
  bool is_peer = call->nr == SYS_getpeername;
  if (state->kind == SOCKET_NETLINK) {
    struct sockaddr_nl address = {.nl_family = AF_NETLINK, .nl_pid = is_peer ? 0 : NETLINK_PORT_ID};
    return write_socket_name(call, &address, sizeof address);
  }
  Endpoint local = state->local, peer = state->peer, real_local, real_peer = peer;
  if (state->kind == SOCKET_OTHER) {
    if (!read_real_endpoints(call, &local, &peer)) return CONTINUE_SYSCALL;
    if (local.host != sandbox_address && local.format == FORMAT_IPV4_MAPPED) local.format = FORMAT_IPV6;
    local.host = INADDR_LOOPBACK;
    if (peer.format) peer = (Endpoint){INADDR_LOOPBACK, peer.port, local.format};
  } else if (state->kind == SOCKET_TCP && is_peer) {
    /* The connection may be pending, or reset. */
    read_real_endpoints(call, &real_local, &real_peer);
    if (!real_peer.format) return CONTINUE_SYSCALL;
  }
  Address address;
  Endpoint endpoint = is_peer ? peer : local;
  return endpoint.format ? write_socket_name(call, &address, format_endpoint(endpoint, &address)) : CONTINUE_SYSCALL;
}

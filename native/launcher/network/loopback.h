/* Maps a job's loopback addresses to the two that are reserved for its sandbox in the host's network namespace. */
#pragma once
#include "../messages.h"
#include "state.h"

void configure_loopback(Message *message);

/* Returns an even IPv4 address in host byte order, or 0 if the sandbox has its own network namespace. */
uint32_t get_sandbox_address(void);

/* Returns a loopback address that no sandbox and no other broker uses. */
uint32_t get_probe_address(void);

/* Returns a new IPv4 socket of `type` that is bound to `host` and `port`, or -1. */
int open_bound_socket(int type, uint32_t host, in_port_t port);

/* Returns the source address of the sandbox's datagrams from ::1. No socket of a job is bound to it or to the next. */
uint32_t get_ipv6_source_address(void);

/* True if a socket of `type` is bound to `port` on `host` or on the wildcard address. */
bool is_port_bound(int type, uint32_t host, in_port_t port);

/* Whether `peer` is ::1, or a real address that replaces it. */
bool is_ipv6_peer(Endpoint peer);

/* Returns the sandbox's address on which a socket of `type` is bound to the port of `peer`, or 0. */
uint32_t find_server_address(int type, Endpoint peer);

in_port_t get_local_port(int fd);

/* Connects without blocking, which could deadlock with a server in the job that waits for the broker. */
long connect_socket(int fd, const Address *address, socklen_t address_length);

/* These update `state`, and return 0 or a negative errno. The caller stores the state. */
long bind_loopback(int fd, SocketState *state, const Address *address);
long bind_ephemeral_port(int fd, SocketState *state);
long connect_stream(int fd, SocketState *state, const Address *address);

/* Sets the peer of `state`, and the source address that the kernel would select for it. */
void set_peer(SocketState *state, Endpoint peer);

/* Emulates getsockname() and getpeername(). */
long emulate_get_name(const Notification *call, const SocketState *state);

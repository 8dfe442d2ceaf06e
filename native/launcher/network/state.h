/* The addresses that a job passed to bind() and connect() for a socket in the host's network namespace. */
#pragma once
#include "../notification.h"
#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/un.h>

typedef union {
  struct sockaddr any;
  struct sockaddr_in v4;
  struct sockaddr_in6 v6;
  struct sockaddr_un local;
  char storage[sizeof(struct sockaddr_storage)]; /* longer than `local`, so sun_path is always terminated */
} Address;

#define LOOPBACK_INDEX 1
/* The port id of every emulated netlink socket. */
#define NETLINK_PORT_ID 1

enum { FORMAT_NONE, FORMAT_IPV4, FORMAT_IPV4_MAPPED, FORMAT_IPV6 };

/* A loopback or wildcard address. In FORMAT_IPV6, a `host` of 0 is :: and any other is ::1. */
typedef struct __attribute__((packed)) {
  uint32_t host;  /* host byte order */
  in_port_t port; /* network byte order */
  uint8_t format;
} Endpoint;

enum { SOCKET_OTHER, SOCKET_TCP, SOCKET_UDP, SOCKET_NETLINK, SOCKET_UNIX_DATAGRAM };
enum { STATE_IPV6 = 1, STATE_IPV6_ONLY = 2 };

/* A job can change it, so it must never grant access. It is zero for a socket that the broker did not create. */
typedef struct {
  Endpoint local, peer;
  uint8_t kind, flags;
} SocketState;

/* Reads the state of the descriptor in the call's first argument. Returns its inode, or 0 if it is not a socket. */
ino_t read_socket_state(const Notification *call, SocketState *state);

/* Stores `state` in `fd`, or in the call's descriptor if `fd` is negative. */
void write_socket_state(const Notification *call, int fd, const SocketState *state);

/* Returns false unless `address` is a loopback or wildcard address. */
bool parse_endpoint(const Address *address, Endpoint *endpoint);

/* Returns the length of the address that it writes to `address`. */
socklen_t format_endpoint(Endpoint endpoint, Address *address);

/* The link-local address that is listed for the loopback interface. It is an alias of ::1. */
extern const struct in6_addr LINK_LOCAL_ADDRESS;

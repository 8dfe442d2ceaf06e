/* Encodes and decodes the messages in docs/launcher.md. The daemon's side is src/sandbox/launcher/frames.ts. */
#include "messages.h"
#include "common.h"
#include <stdarg.h>
#include <sys/socket.h>

#define MAX_MESSAGE_BYTES (64 << 20)

static _Noreturn void exit_with_invalid_value(const char *name, long value, size_t remaining_bytes) {
  char context[128];
  snprintf(context, sizeof context, "%s %ld with %zu bytes remaining in the message", name, value, remaining_bytes);
  errno = EBADMSG;
  exit_with_errno(context);
}

static bool read_exact_bytes(int fd, void *buffer, size_t size_bytes) {
  for (size_t offset = 0; offset < size_bytes;) {
    ssize_t byte_count = read(fd, (char *)buffer + offset, size_bytes - offset);
    if (byte_count <= 0) return false;
    offset += byte_count;
  }
  return true;
}

/* The caller frees message->start. */
bool read_message(int fd, Message *message) {
  uint32_t size_bytes;
  if (!read_exact_bytes(fd, &size_bytes, sizeof size_bytes) || size_bytes > MAX_MESSAGE_BYTES) return false;
  char *body = malloc(size_bytes + 1);
  if (!body) exit_with_errno("malloc");
  *message = (Message){body, body, body + size_bytes, 0};
  if (read_exact_bytes(fd, body, size_bytes)) return true;
  free(body);
  return false;
}

/* Copies the unread fields. The caller frees `start`. */
Message copy_message(const Message *message) {
  size_t size_bytes = message->end - message->next;
  char *body = malloc(size_bytes + 1);
  if (!body) exit_with_errno("malloc");
  memcpy(body, message->next, size_bytes);
  return (Message){body, body, body + size_bytes, 0};
}

bool has_next_field(const Message *message) { return message->next < message->end; }

char *read_string(Message *message) {
  size_t remaining_bytes = message->end - message->next;
  if (remaining_bytes < 5) exit_with_invalid_value("minimum field size", 5, remaining_bytes);
  memcpy(&message->length, message->next, 4);
  char *text = message->next + 4;
  if (message->length > remaining_bytes - 5 || text[message->length])
    exit_with_invalid_value("field length", message->length, remaining_bytes);
  message->next = text + message->length + 1;
  return text;
}

long read_long(Message *message) { return strtol(read_string(message), NULL, 10); }

/* Reads an element count. Exits if it is negative or exceeds the remaining bytes. */
long read_count(Message *message) {
  long element_count = read_long(message);
  if (element_count < 0 || element_count > message->end - message->next)
    exit_with_invalid_value("element count", element_count, message->end - message->next);
  return element_count;
}

/* Reads a count and that many strings into a NULL-terminated array. */
char **read_string_list(Message *message) {
  long element_count = read_count(message);
  char **list = calloc(element_count + 1, sizeof *list);
  if (!list) exit_with_errno("calloc");
  for (long i = 0; i < element_count; i++) list[i] = read_string(message);
  return list;
}

/* Sends one field for each character of `format`: s takes a string, n a long. */
void send_message(int fd, const char *format, ...) {
  char frame[16384], digits[24];
  uint32_t size_bytes = 0;
  va_list values;
  va_start(values, format);
  for (; *format; format++) {
    const char *text = digits;
    if (*format == 's') text = va_arg(values, const char *);
    else snprintf(digits, sizeof digits, "%ld", va_arg(values, long));
    uint32_t length = strlen(text);
    if (size_bytes + length + 9 > sizeof frame)
      exit_with_invalid_value("outgoing field length", length, sizeof frame - size_bytes);
    memcpy(frame + 4 + size_bytes, &length, 4);
    memcpy(frame + 8 + size_bytes, text, length + 1);
    size_bytes += length + 5;
  }
  va_end(values);
  memcpy(frame, &size_bytes, 4);
  /* A failed write means that the daemon is unreachable, so exit. */
  if (write(fd, frame, size_bytes + 4) != (ssize_t)size_bytes + 4) _exit(125);
}

typedef union {
  struct cmsghdr header;
  char buffer[CMSG_SPACE(MAX_FDS * sizeof(int))];
} ControlBuffer;

/* Receives one packet and its descriptors. Returns the descriptor count, or -1 on EOF or truncation. */
int receive_fds(int socket_fd, Message *message, int *fds) {
  static char packet[MAX_PACKET_BYTES];
  ControlBuffer control;
  struct iovec data = {packet, sizeof packet};
  struct msghdr header = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
#ifdef __APPLE__
  /* The socket is a stream, so a length prefix delimits each packet. The descriptors arrive with its first bytes. */
  uint32_t length;
  data = (struct iovec){&length, sizeof length};
  bool has_length = recvmsg(socket_fd, &header, MSG_WAITALL) == 4 && length <= MAX_PACKET_BYTES - 4;
  ssize_t size_bytes = has_length && read_exact_bytes(socket_fd, packet + 4, length) ? 4 + (ssize_t)length : -1;
#else
  ssize_t size_bytes = recvmsg(socket_fd, &header, MSG_CMSG_CLOEXEC);
#endif
  if (size_bytes < 4 || header.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) return -1;
  *message = (Message){packet, packet + 4, packet + size_bytes, 0};
  if (!CMSG_FIRSTHDR(&header)) return 0;
  size_t byte_count = control.header.cmsg_len - CMSG_LEN(0);
  memcpy(fds, CMSG_DATA(&control.header), byte_count);
  return byte_count / sizeof(int);
}

/* Sends `fd` with SCM_RIGHTS and closes it. */
void send_fd(int socket_fd, int fd) {
  ControlBuffer control = {
      .header = {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
  memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
  struct iovec data = {"", 1};
  struct msghdr header = {
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = CMSG_SPACE(sizeof fd)};
  if (sendmsg(socket_fd, &header, 0) < 0) exit_with_errno("sendmsg");
  close(fd);
}

Message read_stdin_message(void) {
  Message message;
  errno = EINVAL;
  if (!read_message(0, &message)) exit_with_errno("cordon-launcher: message on standard input");
  return message;
}

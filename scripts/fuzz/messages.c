/* Fuzzes message decoding from a stream and from a packet, and checks that an encoded field round-trips. */
#include "../../native/launcher/messages.c"
#include <assert.h>
#include <setjmp.h>
#include <sys/mman.h>

static jmp_buf exit_target;

bool streq(const char *a, const char *b) { return strcmp(a, b) == 0; }

void exit_with_errno(const char *operation) {
  (void)operation;
  longjmp(exit_target, 1);
}

/* Each two bits of `selector` choose the decoder for one field. */
static void read_fields(Message *message, unsigned selector) {
  if (setjmp(exit_target)) return;
  for (; has_next_field(message); selector = selector >> 2 | (selector & 3) << 6) {
    if ((selector & 3) == 0) read_long(message);
    else if ((selector & 3) == 1) free(read_string_list(message));
    else assert(strlen(read_string(message)) <= message->length);
    assert(message->next <= message->end);
  }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 2) return 0;
  unsigned selector = *data++;
  size--;
  Message message;
  int input_fd = memfd_create("input", 0), socket_fds[2], fds[MAX_FDS];
  uint32_t length = size;
  /* With a length prefix, the input passes the size check. */
  assert(write(input_fd, &length, 4) == 4 && write(input_fd, data, size) == (ssize_t)size);
  for (int start = 0; start <= 4; start += 4) {
    lseek(input_fd, start, SEEK_SET);
    if (read_message(input_fd, &message)) read_fields(&message, selector), free(message.start);
  }
  close(input_fd);

  assert(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, socket_fds) == 0 && write(socket_fds[0], data, size) == (ssize_t)size);
  if (receive_fds(socket_fds[1], &message, fds) == 0) read_fields(&message, selector);
  char *text = strndup((const char *)data, size);
  if (!setjmp(exit_target)) {
    send_message(socket_fds[0], "sn", text, (long)size);
    assert(receive_fds(socket_fds[1], &message, fds) == 0 && streq(read_string(&message), text) &&
           read_long(&message) == (long)size);
  }
  free(text);
  close(socket_fds[0]);
  close(socket_fds[1]);
  return 0;
}

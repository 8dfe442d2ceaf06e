#pragma once
#include "common.h"

/* A read cursor over the fields of one message. */
typedef struct {
  char *start, *next, *end;
  uint32_t length; /* of the field last read, in bytes */
} Message;

bool read_message(int fd, Message *message);
Message copy_message(const Message *message);
bool has_next_field(const Message *message);
char *read_string(Message *message);
long read_long(Message *message);
long read_count(Message *message);
char **read_string_list(Message *message);
void send_message(int fd, const char *format, ...);
int receive_fds(int socket_fd, Message *message, int *fds);
void send_fd(int socket_fd, int fd);
Message read_stdin_message(void);

#pragma once
#include "common.h"
#include "messages.h"
#include "notification.h"

void configure_socket_broker(Message *message);
long handle_socket_call(const Notification *call);

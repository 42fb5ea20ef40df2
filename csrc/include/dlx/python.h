// All of the kit. Include it before standard headers, as with Python.h.
#pragma once

#include "python/call.h"
#include "python/consumer.h"
#include "python/lifetime.h"
#include "python/producer.h"
#include "python/protocol.h"

#include "dlx.h"

// The earlier name of plain_array.h.
#pragma once

#include "plain_array.h"

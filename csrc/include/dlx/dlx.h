// All of the kit that needs no Python.
#pragma once

#include "core/builder.h"
#include "core/host.h"
#include "core/overlap.h"
#include "core/requirements.h"
#include "core/tensor.h"
#include "core/view.h"
#include "shapes/shape.h"
#include "typed.h"

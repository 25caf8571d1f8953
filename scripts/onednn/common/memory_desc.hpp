// vLLM resizes oneDNN's buffers through two private headers that no package ships. These two stand in for
// them, and reach the same fields through the public C interface.
#pragma once

#include "oneapi/dnnl/dnnl.h"

struct dnnl_memory_desc {
  dnnl_dim_t* dims;
  struct {
    struct {
      dnnl_dim_t* strides;
    } blocking;
  } format_desc;
};

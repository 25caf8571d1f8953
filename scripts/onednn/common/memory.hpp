#pragma once

#include "common/memory_desc.hpp"

namespace dnnl::impl {
struct memory_storage_t {
  void set_data_handle(void* data) { dnnl_memory_set_data_handle(reinterpret_cast<dnnl_memory_t>(this), data); }
};
}  // namespace dnnl::impl

struct dnnl_memory {
  dnnl::impl::memory_storage_t* memory_storage() { return reinterpret_cast<dnnl::impl::memory_storage_t*>(this); }

  // A query answers with a pointer into the memory's own descriptor.
  const dnnl_memory_desc* md() {
    const_dnnl_memory_desc_t own;
    dnnl_memory_get_memory_desc(this, &own);
    auto* view = new dnnl_memory_desc{};
    dnnl_memory_desc_query(own, dnnl_query_dims, &view->dims);
    dnnl_memory_desc_query(own, dnnl_query_strides, &view->format_desc.blocking.strides);
    return view;
  }
};

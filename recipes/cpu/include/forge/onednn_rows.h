// Points a oneDNN operand at a new matrix through the public API alone.
#pragma once

#include <oneapi/dnnl/dnnl.hpp>

namespace forge {

// Makes `operand` describe `rows` rows at `data`, `stride` elements apart, keeping its width and
// type. Creating a memory object costs as much as a small product, so that happens only when the
// shape changes; the C calls read the present shape without copying it.
inline void bind_rows(dnnl::memory& operand, const void* data, dnnl_dim_t rows,
                      dnnl_dim_t stride) {
  const_dnnl_memory_desc_t desc;
  const dnnl_dims_t* dims;
  const dnnl_dims_t* strides;
  const char* failure = "could not read an operand's shape";
  dnnl::error::wrap_c_api(dnnl_memory_get_memory_desc(operand.get(), &desc), failure);
  dnnl::error::wrap_c_api(dnnl_memory_desc_query(desc, dnnl_query_dims, &dims), failure);
  dnnl::error::wrap_c_api(dnnl_memory_desc_query(desc, dnnl_query_strides, &strides), failure);

  void* handle = const_cast<void*>(data);
  if ((*dims)[0] == rows && (*strides)[0] == stride) {
    operand.set_data_handle(handle);
    return;
  }
  const dnnl::memory::desc shape({rows, (*dims)[1]}, operand.get_desc().get_data_type(),
                                 {stride, 1});
  operand = dnnl::memory(shape, operand.get_engine(), handle);
}

}  // namespace forge

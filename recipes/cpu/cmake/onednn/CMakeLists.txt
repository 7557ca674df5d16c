# Stands where upstream expects oneDNN's source, and offers the toolchain's prebuilt library.
project(oneDNN LANGUAGES NONE)

add_library(dnnl SHARED IMPORTED GLOBAL)
set_target_properties(dnnl PROPERTIES IMPORTED_LOCATION "${FORGE_TOOLCHAIN}/lib/libdnnl.so")

# torch ships the headers of another oneDNN release. Upstream searches this folder before torch's.
file(MAKE_DIRECTORY "${oneDNN_BINARY_DIR}/include")
file(CREATE_LINK "${FORGE_TOOLCHAIN}/include/oneapi" "${oneDNN_BINARY_DIR}/include/oneapi" SYMBOLIC)

"""vLLM's CPU kernels, built by scikit-build-core over upstream's own CMake files."""

# Answers the plugin's find_package(Torch) when torch is a CUDA build, whose own config demands the
# CUDA toolkit. The plugin's setup.py passes no options on, so the folder comes from a variable.
set(FORGE_TORCH_ROOT "$ENV{FORGE_TORCH_ROOT}")
include("${CMAKE_CURRENT_LIST_DIR}/../../cpu/cmake/torch/TorchConfig.cmake")
get_target_property(TORCH_INCLUDE_DIRS torch INTERFACE_INCLUDE_DIRECTORIES)

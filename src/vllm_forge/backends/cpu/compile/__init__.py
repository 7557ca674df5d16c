"""From a patched source to kernel libraries: CMake, compile steps, tuning and Arm's libraries."""

# Upstream builds Arm Compute Library while it configures, on every core. It finds this instead.
cmake_minimum_required(VERSION 3.26)
project(ArmCompute LANGUAGES NONE)

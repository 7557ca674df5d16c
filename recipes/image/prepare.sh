#!/bin/sh
# Adds to a base image what vllm-forge needs, and the user that serves.
# With --compiler, it also adds the system's C++ compiler.
set -eu

if command -v apt-get >/dev/null; then
  apt-get update
  apt-get install --yes --no-install-recommends \
    ca-certificates python3 python3-venv util-linux ${1:+g++}
  rm -rf /var/lib/apt/lists/*
else
  yum install --assumeyes ca-certificates python3 shadow-utils util-linux ${1:+gcc-c++}
  yum clean all
fi

useradd --uid 10001 --user-group --create-home vllm
install -d -o vllm -g vllm /home/vllm/.cache
python3 -m venv /opt/forge

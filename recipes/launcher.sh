#!/bin/sh
# vllm-forge from this bundle, with the bundle's own Python. It never uses the network.
here=$(dirname "$(readlink -f "$0")")
unset PYTHONHOME
export PYTHONPATH="$here/toolkit" VLLM_FORGE_BUNDLE="$here"
exec "$here/python/bin/python" -s -P -m vllm_forge "$@"

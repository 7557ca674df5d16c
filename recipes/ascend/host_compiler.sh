#!/usr/bin/env bash
# CMake's launcher for the plugin. It sends GCC through the compile cache, and no other compiler.
# ccache's settings arrive under other names, so a ccache that the plugin finds by itself has none.
if [[ -n $FORGE_LAUNCHER && ${1##*/} =~ ^(.*-)?(cc|gcc|[cg]\+\+)(-[0-9.]+)?$ ]]; then
  for name in "${!FORGE_CCACHE_@}"; do
    export "${name#FORGE_}=${!name}"
  done
  exec "$FORGE_LAUNCHER" "$@"
fi
exec "$@"

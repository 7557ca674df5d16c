# Arranges a kernel target's sources as the steps that backends/cpu/steps.py has derived.
#
#   FORGE_STEPS   the sources of each step, with commas between them, the longest step first
#   FORGE_ATTENTION_PARTS_<target>   how many steps its attention loops get; 0 for none
#   FORGE_AMX_NEEDS_BFLOAT16   whether the parts may leave out AMX's loops for other types
#   FORGE_HALVING   the targets that compile a long source in two halves
#   FORGE_DIVIDED_<source>, FORGE_SHARED_<source>   the functions that one half gets, and that both do

# A source of our own, in `result`. It keeps its date for as long as its text stays the same.
function(forge_write_step result target name text)
  set(path "${CMAKE_BINARY_DIR}/steps/${target}/${name}")
  file(CONFIGURE OUTPUT "${path}" CONTENT "${text}" @ONLY)
  set(${result} "${path}" PARENT_SCOPE)
endfunction()

function(forge_split_attention result target source)
  set(count ${FORGE_ATTENTION_PARTS_${target}})
  forge_write_step(steps ${target} "${source}"
    "#include \"forge/attention_front.h\"\n#include \"${source}\"\n")
  math(EXPR last "${count} - 1")
  set(shared "#define FORGE_PARTS ${count}\n")
  if(FORGE_AMX_NEEDS_BFLOAT16)
    string(APPEND shared "#define FORGE_AMX_NEEDS_BFLOAT16\n")
  endif()
  foreach(part RANGE ${last})
    forge_write_step(step ${target} "${source}.${part}.cpp"
      "${shared}#define FORGE_PART ${part}\n#include \"forge/attention_part.h\"\n")
    list(APPEND steps "${step}")
  endforeach()
  set(${result} "${steps}" PARENT_SCOPE)
endfunction()

# A function leaves a half through an `auto` parameter: it becomes a template that nothing uses.
function(forge_halve result target source)
  set(half_0 "")
  set(half_1 "")
  set(other 1)
  foreach(name IN LISTS FORGE_DIVIDED_${source})
    string(APPEND half_${other} "#define ${name}(...) ${name}(__VA_ARGS__ __VA_OPT__(,) auto = 0)\n")
    math(EXPR other "1 - ${other}")
  endforeach()
  foreach(name IN LISTS FORGE_SHARED_${source})
    string(APPEND half_1 "#define ${name} forge_copy_of_${name}\n")
  endforeach()
  forge_write_step(first ${target} "${source}.0.cpp" "${half_0}#include \"${source}\"\n")
  forge_write_step(second ${target} "${source}.1.cpp" "${half_1}#include \"${source}\"\n")
  set(${result} "${first}" "${second}" PARENT_SCOPE)
endfunction()

# What a file has been given for itself would be lost if another file included it.
function(forge_has_own_options result source)
  set(${result} OFF PARENT_SCOPE)
  foreach(property COMPILE_DEFINITIONS COMPILE_FLAGS COMPILE_OPTIONS HEADER_FILE_ONLY INCLUDE_DIRECTORIES
                   OBJECT_DEPENDS SKIP_PRECOMPILE_HEADERS SKIP_UNITY_BUILD_INCLUSION)
    get_source_file_property(value "${source}" ${property})
    if(value)
      set(${result} ON PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# Among jobs that are ready, ninja starts the one listed first.
function(forge_arrange_steps target)
  get_target_property(sources ${target} SOURCES)
  list(REMOVE_DUPLICATES sources)
  set(steps "")
  foreach(step IN LISTS FORGE_STEPS)
    string(REPLACE "," ";" named "${step}")
    set(batch "")
    foreach(source IN LISTS named)
      if(source IN_LIST sources)
        list(REMOVE_ITEM sources "${source}")
        forge_has_own_options(is_alone "${source}")
        if(is_alone)
          list(APPEND steps "${source}")
        elseif(FORGE_DIVIDED_${source} AND target IN_LIST FORGE_HALVING)
          forge_halve(halves ${target} "${source}")
          list(APPEND steps ${halves})
        elseif(source STREQUAL "csrc/cpu/cpu_attn.cpp" AND FORGE_ATTENTION_PARTS_${target})
          forge_split_attention(parts ${target} "${source}")
          list(APPEND steps ${parts})
        else()
          list(APPEND batch "${source}")
        endif()
      endif()
    endforeach()
    list(LENGTH batch size)
    if(size GREATER 1)
      list(GET named 0 name)
      list(JOIN batch "\"\n#include \"" text)
      forge_write_step(batch ${target} "${name}" "#include \"${text}\"\n")
    endif()
    list(APPEND steps ${batch})
  endforeach()
  list(APPEND steps ${sources})
  set_target_properties(${target} PROPERTIES SOURCES "${steps}")
  target_include_directories(${target} PRIVATE "${CMAKE_SOURCE_DIR}")
endfunction()

# Arranges a kernel target's sources as the steps that backends/cpu/compile/steps.py has found to be proven.
#
#   FORGE_STEPS   the sources of each step, with commas between them, the longest step first
#   FORGE_ATTENTION_PARTS_<target>   how many steps its attention loops get; 0 for none
#   FORGE_PRECOMPILED   the sources in the tree that may have torch's precompiled header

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
  foreach(part RANGE ${last})
    forge_write_step(step ${target} "${source}.${part}.cpp"
      "#define FORGE_PARTS ${count}\n#define FORGE_PART ${part}\n#include \"forge/attention_part.h\"\n")
    list(APPEND steps "${step}")
  endforeach()
  set(${result} "${steps}" PARENT_SCOPE)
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
  foreach(source IN LISTS sources)
    string(FIND "${source}" "${FORGE_RECIPE}/" place_in_recipe)
    string(REPLACE "${CMAKE_SOURCE_DIR}/" "" name "${source}")
    if(NOT name IN_LIST FORGE_PRECOMPILED AND NOT place_in_recipe EQUAL 0 AND NOT source MATCHES "^[$]<")
      set_source_files_properties("${source}" PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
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

# Keeps the place of a build out of what it compiles, with or without ccache.

# From the environment, so that having a compile cache is no input of the wheel.
set(CMAKE_C_COMPILER_LAUNCHER "$ENV{FORGE_LAUNCHER}")
set(CMAKE_CXX_COMPILER_LAUNCHER "$ENV{FORGE_LAUNCHER}")

# The options that make error messages say `name` for `folder`. ccache hands the compiler a path
# that is relative to the build folder, so that spelling gets the same name.
function(forge_rename_options result folder name)
  cmake_path(RELATIVE_PATH folder BASE_DIRECTORY "${CMAKE_BINARY_DIR}" OUTPUT_VARIABLE relative)
  set(${result} "-ffile-prefix-map=${folder}/=${name}/" "-ffile-prefix-map=${relative}/=${name}/" PARENT_SCOPE)
endfunction()

function(forge_rename folder name)
  forge_rename_options(options "${folder}" "${name}")
  add_compile_options(${options})
endfunction()

# Its relative spelling is no prefix at all.
add_compile_options("-ffile-prefix-map=${CMAKE_BINARY_DIR}/=")
forge_rename("${FORGE_TOOLCHAIN}" toolchain)

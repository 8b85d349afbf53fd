# The extension modules. They know tensors only by their addresses, so one build serves every PyTorch.
if(NOT SKBUILD)
  set(Python_EXECUTABLE "${TILEHOUND_PYTHON}")
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# Each has a C++ runtime of its own, so each needs its own domain, or one would translate the other's exceptions.
foreach(name native referee)
  nanobind_add_module(_${name} STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN tilehound_${name}
                      ${name}.cpp)
  target_link_options(_${name} PRIVATE ${static_cxx_runtime} LINKER:--exclude-libs,ALL)
endforeach()
target_link_libraries(_native PRIVATE tilehound)
target_link_libraries(_referee PRIVATE th_referee)

if(SKBUILD)
  # A wheel cannot hold links, and would get one more copy of the library for the full version's name.
  set_target_properties(tilehound PROPERTIES VERSION 0)
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
  install(TARGETS _native _referee DESTINATION .)
else()
  # With build/python on its path, Python finds what a wheel has, as links to the sources and the programs.
  set(package "${CMAKE_CURRENT_BINARY_DIR}/tilehound")
  set_target_properties(_native _referee PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
  add_dependencies(_native _referee tilehound_cli)
  file(MAKE_DIRECTORY "${package}")
  file(GLOB modules CONFIGURE_DEPENDS tilehound/*.py tilehound/_*/__init__.py)
  list(TRANSFORM modules REPLACE "(/_[a-z]+)/__init__.py$" "\\1")
  foreach(original IN LISTS modules ITEMS "${PROJECT_BINARY_DIR}/bin")
    cmake_path(GET original FILENAME name)
    file(CREATE_LINK "${original}" "${package}/${name}" SYMBOLIC)
  endforeach()
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/tests/python" "${CMAKE_CURRENT_BINARY_DIR}/tests" SYMBOLIC)
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/interpreter" "${Python_EXECUTABLE}")
endif()

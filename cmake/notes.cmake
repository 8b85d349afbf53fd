# Embeds the pages that an evolving agent may read, as the initialisers of a table.
set(notes "")
foreach(page attention.md hopper.md kernels.md referee.md)
  file(READ "${PROJECT_SOURCE_DIR}/docs/${page}" text)
  string(APPEND notes "{\"${page}\", R\"embedded(${text})embedded\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "docs/${page}")
endforeach()
file(CONFIGURE OUTPUT "${generated}/notes.inc" CONTENT "@notes@" @ONLY)

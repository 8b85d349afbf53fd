# Embeds the pages that an evolving agent may read, as the initialisers of a table.
set(notes "")
foreach(page attention.md decoding.md experts.md fusion.md hopper.md kernels.md packed.md paged-attention.md
             referee.md training.md)
  file(READ "${PROJECT_SOURCE_DIR}/docs/${page}" text)
  string(APPEND notes "{\"${page}\", R\"embedded(${text})embedded\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "docs/${page}")
endforeach()
file(CONFIGURE OUTPUT "${generated}/notes.inc" CONTENT "@notes@" @ONLY)

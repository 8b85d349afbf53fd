# Each example also builds by itself, against an installed tilehound.
add_subdirectory(c)

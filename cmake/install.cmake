# The program, the C library and its headers, and the package behind find_package(tilehound).
include(CMakePackageConfigHelpers)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/tilehound")
install(TARGETS tilehound_cli)
install(TARGETS tilehound_dropin DESTINATION "${CMAKE_INSTALL_LIBDIR}")
install(TARGETS tilehound EXPORT tilehound INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/tilehound TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT tilehound NAMESPACE tilehound:: FILE tilehoundConfig.cmake DESTINATION "${package_folder}")
write_basic_package_version_file(tilehoundConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/tilehoundConfigVersion.cmake" DESTINATION "${package_folder}")

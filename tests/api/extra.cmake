# The C API is linked in, so that its allocations are counted.
target_sources(${target} PRIVATE runtime/allocations.cpp $<TARGET_OBJECTS:tilehound>)
target_link_libraries(${target} PRIVATE th_runtime)
add_dependencies(${target} fake_gpu fake_cublasLt)

# libqgemm.so, its header, and the package that `find_package(qgemm)` reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(qgemm SHARED qgemm.cpp)
target_include_directories(qgemm PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_compile_features(qgemm PUBLIC cxx_std_17)
target_link_libraries(qgemm PRIVATE qgemm_kernels)
# Its copy of the CUDA runtime must not stand in for the program's.
target_link_options(qgemm PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_target_properties(qgemm PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package "${CMAKE_INSTALL_LIBDIR}/cmake/qgemm")
write_basic_package_version_file(qgemmConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS qgemm EXPORT qgemm LIBRARY COMPONENT library
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/ TYPE INCLUDE COMPONENT library)
install(EXPORT qgemm NAMESPACE qgemm:: FILE qgemmConfig.cmake DESTINATION "${package}"
        COMPONENT library)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/qgemmConfigVersion.cmake" DESTINATION "${package}"
        COMPONENT library)

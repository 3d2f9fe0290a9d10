# `cmake --install`, the CMake package and the Debian package.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set_target_properties(tessera PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
install(TARGETS tessera EXPORT TesseraTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

# Headers in subfolders are internal.
install(FILES tessera.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tessera)
foreach(folder IN LISTS TESSERA_FOLDERS)
  file(GLOB headers CONFIGURE_DEPENDS ${folder}/*.h)
  install(FILES ${headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tessera/${folder})
endforeach()

# The models are exported apart, so that a project without them need not find PCRE2.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Tessera)
set(TESSERA_HAS_MODELS OFF)
if(TARGET tessera-models)
  set(TESSERA_HAS_MODELS ON)
  set_target_properties(tessera-models PROPERTIES VERSION ${PROJECT_VERSION} INSTALL_RPATH "$ORIGIN"
                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  install(TARGETS tessera-models EXPORT TesseraModels)
  install(EXPORT TesseraModels NAMESPACE Tessera:: DESTINATION ${package_folder})
  install(DIRECTORY models DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tessera
          FILES_MATCHING PATTERN *.h PATTERN detail EXCLUDE)
endif()
install(FILES README.md DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/tessera)
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/tessera)

foreach(tool tessera-diagnose tessera-generate tessera-plan tessera-run tessera-train)
  if(TARGET ${tool})
    file(RELATIVE_PATH to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
    set_target_properties(${tool} PROPERTIES INSTALL_RPATH "$ORIGIN/${to_library}")
    install(TARGETS ${tool})
  endif()
endforeach()

get_target_property(TESSERA_LIBRARY_TYPE tessera TYPE)
install(EXPORT TesseraTargets NAMESPACE Tessera:: DESTINATION ${package_folder})
configure_file(cmake/TesseraConfig.cmake.in TesseraConfig.cmake @ONLY)
write_basic_package_version_file(TesseraConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/TesseraConfig.cmake
              ${PROJECT_BINARY_DIR}/TesseraConfigVersion.cmake DESTINATION ${package_folder})

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_NAME libtessera-dev)
set(CPACK_PACKAGE_CONTACT "The Tessera project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "C++20 library for distributed tensors")
set(CPACK_PACKAGE_DESCRIPTION
    "Device meshes, sharded tensors with gradients, context-parallel attention and a simulator.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_STRIP_FILES ON)
# Users of the static library link its dependencies themselves.
set(depends "g++")
if(TESSERA_LIBRARY_TYPE STREQUAL "STATIC_LIBRARY")
  list(APPEND depends libfmt-dev libutf8proc-dev)
  if(TESSERA_HAS_MODELS)
    list(APPEND depends libpcre2-dev)
  endif()
  if(TESSERA_HAS_ONEDNN)
    list(APPEND depends libdnnl-dev)
  endif()
  if(TESSERA_USE_FFTW)
    list(APPEND depends libfftw3-dev)
  endif()
  if(TESSERA_HAS_MPI)
    list(APPEND depends libopenmpi-dev)
  endif()
endif()
list(JOIN depends ", " CPACK_DEBIAN_PACKAGE_DEPENDS)
if(TESSERA_HAS_MPI)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "openmpi-bin, openssh-client")
endif()
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libeigen3-dev, libdlpack-dev")
include(CPack)

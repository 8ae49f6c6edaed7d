find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/find_tensorflow.py
  OUTPUT_VARIABLE tensorflow OUTPUT_STRIP_TRAILING_WHITESPACE
  ERROR_VARIABLE problem RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "The ops are compiled against TensorFlow, which did not import:\n${problem}")
endif()
list(POP_FRONT tensorflow tf_version tf_include tf_library)

# Whatever includes TensorFlow takes long to compile, so it is one unit and not optimized much.
file(GLOB op_sources CONFIGURE_DEPENDS *.cc)
add_library(embedvar_ops MODULE ${op_sources})
set_target_properties(embedvar_ops PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                                              SKIP_BUILD_RPATH ON)
target_include_directories(embedvar_ops SYSTEM PRIVATE ${tf_include})
# TensorFlow is built with NDEBUG, and its headers must be read the same way.
target_compile_definitions(embedvar_ops PRIVATE NDEBUG)
target_compile_definitions(embedvar_core PUBLIC ${tensorflow})
target_compile_options(embedvar_ops PRIVATE -O1)
target_link_libraries(embedvar_ops PRIVATE embedvar_core ${tf_library})

file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/tensorflow_version.txt ${tf_version})
install(TARGETS embedvar_ops DESTINATION tf_embedvar/lib)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tensorflow_version.txt DESTINATION tf_embedvar/lib)

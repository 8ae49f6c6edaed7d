find_package(GTest REQUIRED)
file(GLOB test_sources CONFIGURE_DEPENDS *.cc)
add_executable(core_tests ${test_sources})
target_link_libraries(core_tests PRIVATE embedvar_core GTest::gtest_main)

add_library(probe MODULE probe.cpp $<TARGET_OBJECTS:core>)
target_link_libraries(probe PRIVATE settings)

add_executable(fuzz fuzz.cpp ${sources})
target_link_libraries(fuzz PRIVATE settings)
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
target_compile_options(fuzz PRIVATE ${sanitizers} -O0 -g1 -D_GLIBCXX_ASSERTIONS)
target_link_options(fuzz PRIVATE ${sanitizers})
set_target_properties(fuzz PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

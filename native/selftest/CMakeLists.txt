add_executable(selftest main.cpp random_model.cpp)
target_link_libraries(selftest PRIVATE qiln_core)

if(TARGET kernels_avx2)
  foreach(name avxvnni avx512)
    add_library(emulated_${name} OBJECT ../kernels/table.cpp)
    target_compile_options(emulated_${name} PRIVATE ${avx2} -Wno-psabi)
    target_compile_definitions(emulated_${name} PRIVATE QILN_ISA_HEADER="selftest/emulated_${name}.h"
      QILN_ISA_NAME="${name}-emulated" QILN_ISA_TABLE=emulated_${name})
    target_sources(selftest PRIVATE $<TARGET_OBJECTS:emulated_${name}>)
  endforeach()
  target_compile_definitions(selftest PRIVATE QILN_WITH_emulated)
endif()

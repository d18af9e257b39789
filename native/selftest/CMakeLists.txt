add_executable(selftest main.cpp random_model.cpp)
target_link_libraries(selftest PRIVATE qiln_core)

if(TARGET kernels_avx2)
  add_library(kernels_emulated OBJECT ../kernels/table.cpp)
  target_compile_options(kernels_emulated PRIVATE ${avx2})
  target_compile_definitions(kernels_emulated PRIVATE QILN_ISA_HEADER="selftest/emulated_avxvnni.h"
    QILN_ISA_NAME="avxvnni-emulated" QILN_ISA_TABLE=kernels_emulated)
  target_sources(selftest PRIVATE $<TARGET_OBJECTS:kernels_emulated>)
  target_compile_definitions(selftest PRIVATE QILN_WITH_emulated)
endif()

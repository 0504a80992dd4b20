# llama-cpp-python forces this option on, but never loads that library, which is most of the build.
set(LLAMA_BUILD_COMMON OFF)

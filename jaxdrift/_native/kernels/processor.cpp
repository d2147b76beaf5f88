// It is compiled for any processor of the architecture, so that it is safe to ask before loading any other library.

// The widest vectors, in bytes, that this processor and its operating system can run.
extern "C" __attribute__((visibility("default"))) int jaxdrift_vector_bytes() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) return 64;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 32;
#endif
  return 16;
}

// The build asks too.
#ifdef AS_PROGRAM
int main() { return jaxdrift_vector_bytes(); }
#endif

"""The time loop as an XLA custom call, in C++ and CUDA."""

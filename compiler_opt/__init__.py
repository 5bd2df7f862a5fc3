"""Makes C and C++ programs smaller by learning LLVM's inlining decisions."""

__version__ = "0.1.0"

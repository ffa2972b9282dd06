// Errors on their way from Python, through an op, and back.
#pragma once

#include <string>

namespace qgemm::ops {

// Python sees the very exception that this thread's declined call raised. C++ sees `text`.
[[noreturn]] void throw_python_error(const std::string& text);

}  // namespace qgemm::ops

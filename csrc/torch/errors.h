// Errors on their way from Python, through an op, and back.
#pragma once

#include <string>

namespace qgemm::ops {

// `error` is "Type:message". Python sees an exception of that type.
[[noreturn]] void throw_python_error(const std::string& error);

}  // namespace qgemm::ops

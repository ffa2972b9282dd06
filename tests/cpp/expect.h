// Counts checks, and reports the first few that fail.
#pragma once

#include <cstdio>
#include <string>

namespace testing {

inline long checks = 0, failures = 0;

inline void record(bool passed, const char* condition, int row, const std::string& context = "") {
  ++checks;
  if (!passed && ++failures <= 20)
    std::printf("line %d: %s  %s\n", row, condition, context.c_str());
}

// The program's exit status.
inline int finish() {
  std::printf("%ld checks, %ld failed\n", checks, failures);
  return failures > 0 || checks == 0;
}

}  // namespace testing

#define EXPECT(condition, ...) testing::record(condition, #condition, __LINE__, ##__VA_ARGS__)
